"""A Graft server on this machine, and traffic for it."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

from graft_tools.bench.apis import Target
from graft_tools.bench.load import run_load
from graft_tools.bench.workloads import Request, Workload, new_prompt
from lorax import Client


def load_or_exit(target: Target, requests: Sequence[Request], clients: int) -> dict[str, Any]:
    """The summary of a load. One with a failed request would be no figure."""
    summary = run_load(target, requests, clients).summary()
    if summary["failures"]:
        sys.exit(f"Requests failed: {summary['failures']}")
    return summary


class Server:
    def __init__(self, url: str, launcher: psutil.Process) -> None:
        self.url = url
        self._launcher = launcher

    def generate(self, adapter: Path | None, prompt_tokens: int, new_tokens: int) -> None:
        named = str(adapter) if adapter else None
        client, prompt = Client(self.url, timeout=600), new_prompt(prompt_tokens)
        client.generate(prompt, named, "local", max_new_tokens=new_tokens, ignore_eos_token=True)

    def tokens_per_second(self, workload: Workload, adapters: Sequence[Path | None]) -> float:
        """Makes one request for each entry of `adapters`."""
        requests = [
            Request(new_prompt(workload.prompt_tokens), workload.new_tokens, str(each) if each else None)
            for each in adapters
        ]
        summary = load_or_exit(Target(self.url, adapter_source="local"), requests, workload.clients)
        return len(requests) * workload.counted_tokens / float(summary["seconds"])

    def per_token_ms(self, prompt_tokens: int) -> float:
        summary = load_or_exit(Target(self.url), [Request(new_prompt(prompt_tokens), 64, None)], 1)
        return float(summary["per_token_ms"]["p50"])

    def token_times(self, work: Callable[[], object], lead: int) -> list[float]:
        """When a stream's tokens arrive: `lead` of them first, and the rest while `work` runs."""
        stream = Client(self.url, timeout=600).generate_stream(
            "Once", max_new_tokens=4000, ignore_eos_token=True
        )
        times = [time.perf_counter() for _ in islice(stream, lead)]
        with ThreadPoolExecutor(1) as pool:
            working = pool.submit(work)
            while not working.done():
                next(stream)
                times.append(time.perf_counter())
            working.result()
        return times

    def shard_processes(self) -> list[psutil.Process]:
        """With their spares, which are younger."""
        return [each for each in self._launcher.children() if "graft_server" in each.cmdline()]

    def wait_until_idle(self) -> None:
        """A spare shard starts a moment after the server is ready, and then does its imports."""
        before = 0.0
        while abs((used := sum(each.cpu_times().user for each in self.shard_processes())) - before) > 0.03:
            before = used
            time.sleep(0.5)

    def resident_mebibytes(self) -> int:
        processes = (self._launcher, *self._launcher.children(recursive=True))
        return sum(each.memory_info().rss for each in processes) // 2**20


@contextmanager
def serve(model_id: str, *flags: object) -> Iterator[Server]:
    command = [sys.executable, "-m", "graft_launcher", "--model-id", model_id, "--hostname", "127.0.0.1"]
    start = time.perf_counter()
    # The benchmarks write their adapters into temporary folders.
    command += ["--port", "0", "--adapter-root", tempfile.gettempdir(), *map(str, flags)]
    # Requests are logged as usual, but their lines would bury the figures.
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as launcher,
    ):
        try:
            ready = re.search(r"http://\S+", launcher.stdout.readline() if launcher.stdout else "")
            if not ready:
                log.seek(0)
                sys.exit(f"Graft did not start:\n{log.read()}")
            print(f"Ready after {time.perf_counter() - start:.1f} s\n")
            server = Server(ready[0], psutil.Process(launcher.pid))
            server.wait_until_idle()
            yield server
        finally:
            launcher.terminate()
