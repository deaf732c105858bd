"""Runs the image that GRAFT_IMAGE names, and leaves no container behind."""

import contextlib
import hashlib
import json
import os
import subprocess
import time

from harness.server import START_SECONDS, Server, wait_until


def docker(*arguments):
    done = subprocess.run(["docker", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def image():
    return os.environ.get("GRAFT_IMAGE", "graft")


class Container(Server):
    def __init__(self, identity):
        self.id = identity
        self.url = None

    def log(self):
        return subprocess.check_output(["docker", "logs", self.id], stderr=subprocess.STDOUT, text=True)

    def state(self):
        return json.loads(docker("inspect", "--format", "{{json .State}}", self.id))

    def wait_until_ready(self):
        def is_healthy():
            time.sleep(0.5)  # Each look starts a process.
            state = self.state()
            assert state["Running"], "The container has stopped."
            return state["Health"]["Status"] == "healthy"

        wait_until(is_healthy, "the health check to pass", START_SECONDS)
        self.url = f"http://{docker('port', self.id).split()[-1]}"


@contextlib.contextmanager
def run_image(options, flags, port=80):
    """Starts it without waiting. Settings for the Hub are passed on."""
    hub = [f"--env={name}" for name in os.environ if name.startswith(("HF_HUB_", "HF_ENDPOINT"))]
    usual = ["--shm-size=1g", f"--publish=127.0.0.1::{port}", "--env=AWS_EC2_METADATA_DISABLED=true"]
    container = Container(docker("create", *usual, *hub, *options, image(), *flags))
    try:
        docker("start", container.id)
        yield container
    except BaseException:
        print(container.log()[-8000:])
        raise
    finally:
        docker("rm", "--force", "--volumes", container.id)


def leave_as_lorax(data, model_id, commit, files):
    """Writes a Hub cache as LoRAX's older huggingface_hub did, with nothing that newer ones add."""
    repository = data / f"models--{model_id.replace('/', '--')}"
    for folder in ("blobs", "refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    for file in files:
        content = file.read_bytes()
        blob = f"blobs/{hashlib.sha256(content).hexdigest()}"
        (repository / blob).write_bytes(content)
        (repository / "snapshots" / commit / file.name).symlink_to(f"../../{blob}")
    return repository
