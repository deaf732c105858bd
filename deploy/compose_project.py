"""Runs compose.yaml under a name and on a port of its own, for tests and measurements."""

import os
import secrets
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import requests

DEPLOY = Path(__file__).parent
REPLICAS = ("replica-1", "replica-2")
READY_SECONDS = 600
PRINT_METRICS = "import urllib.request as r; print(r.urlopen('http://127.0.0.1/metrics').read().decode())"


def find_compose() -> str:
    for command in ("docker compose", "docker-compose"):
        # Compose 1, which Debian 12 has, can neither list projects nor read compose.yaml.
        with suppress(FileNotFoundError):
            if subprocess.run([*command.split(), "ls"], capture_output=True).returncode == 0:
                return command
    raise RuntimeError("This needs a running Docker, and Compose 2.17 or newer as its plugin or on PATH.")


class ComposeProject:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self.environment = {
            **os.environ,
            "COMPOSE": find_compose(),
            "COMPOSE_FILE": str(DEPLOY / "compose.yaml"),
            "COMPOSE_PROJECT_NAME": f"graft-{secrets.token_hex(4)}",
            "GRAFT_LISTEN": "127.0.0.1:",
            "GRAFT_USER": f"{os.getuid()}:{os.getgid()}",
            **variables,
        }

    def run(self, *arguments: str) -> str:
        command = [*self.environment["COMPOSE"].split(), *arguments]
        return subprocess.check_output(command, env=self.environment, stdin=subprocess.DEVNULL, text=True)

    def url(self) -> str:
        return f"http://{self.run('port', 'proxy', '8080').strip()}"

    def wait_for_replicas(self, count: int = len(REPLICAS)) -> None:
        url, deadline = self.url(), time.monotonic() + READY_SECONDS
        while time.monotonic() < deadline:
            with suppress(requests.ConnectionError):
                if int(requests.get(f"{url}/ready-replicas", timeout=60).text) == count:
                    return
            time.sleep(0.2)
        raise TimeoutError(f"The proxy never had {count} ready replicas:\n{self.run('logs', '--tail', '30')}")

    def total(self, metric: str) -> float:
        """Over all of its labels, and both replicas."""
        texts = [self.run("exec", "-T", replica, "python", "-c", PRINT_METRICS) for replica in REPLICAS]
        series = [
            line for line in "".join(texts).splitlines() if line.startswith((f"{metric} ", f"{metric}{{"))
        ]
        if not series:
            raise LookupError(f"The replicas report no {metric}.")
        return sum(float(line.split()[-1]) for line in series)


@contextmanager
def compose_up(model_id: str, data: Path, settings: Mapping[str, object]) -> Iterator[ComposeProject]:
    """The replicas get replica.env and then `settings`."""
    with tempfile.NamedTemporaryFile("w") as replica_env:
        lines = [
            f"{name}={value}" for name, value in {"AWS_EC2_METADATA_DISABLED": "true", **settings}.items()
        ]
        print((DEPLOY / "replica.env").read_text(), *lines, sep="\n", file=replica_env, flush=True)
        project = ComposeProject(
            {"MODEL_ID": model_id, "GRAFT_DATA": str(data), "REPLICA_ENV": replica_env.name}
        )
        try:
            project.run("up", "--detach", "--wait", "--wait-timeout", str(READY_SECONDS))
            project.wait_for_replicas()
            yield project
        finally:
            project.run("down", "--timeout", "10")
