"""A Graft server on this machine, and traffic for it."""

import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
from transformers import AutoTokenizer

from benchmarks.workloads import Workload
from lorax import Client


class Server:
    def __init__(self, url: str, launcher: psutil.Process, words: list[str]) -> None:
        self.url = url
        self._launcher = launcher
        self._words = words

    def generate(self, adapter: Path | None, prompt_tokens: int, new_tokens: int) -> None:
        # A prompt of its own, so that the prefix cache does not help.
        prompt = "".join(random.choices(self._words, k=prompt_tokens))
        adapter_id = str(adapter) if adapter else None
        client = Client(self.url, timeout=600)
        details = client.generate(
            prompt, adapter_id, "local", max_new_tokens=new_tokens, ignore_eos_token=True
        ).details
        if not details or details.generated_tokens != new_tokens:
            sys.exit(f"A request did not get its {new_tokens} tokens.")

    def tokens_per_second(self, workload: Workload, adapters: Sequence[Path | None]) -> float:
        """Makes one request for each entry of `adapters`."""
        start = time.perf_counter()
        with ThreadPoolExecutor(workload.clients) as clients:
            list(
                clients.map(
                    lambda each: self.generate(each, workload.prompt_tokens, workload.new_tokens), adapters
                )
            )
        return len(adapters) * workload.counted_tokens / (time.perf_counter() - start)

    def resident_mebibytes(self) -> int:
        processes = (self._launcher, *self._launcher.children(recursive=True))
        return sum(each.memory_info().rss for each in processes) // 2**20


@contextmanager
def serve(model_id: str, *flags: object) -> Iterator[Server]:
    tokenizer = AutoTokenizer.from_pretrained(model_id)
    pieces = (tokenizer.convert_tokens_to_string([piece]) for piece in tokenizer.get_vocab())
    one_token_words = [piece for piece in pieces if re.fullmatch(" [a-z]{4,}", piece)]
    command = [sys.executable, "-m", "graft_launcher", "--model-id", model_id, "--hostname", "127.0.0.1"]
    start = time.perf_counter()
    with subprocess.Popen(
        [*command, "--port", "0", *map(str, flags)], stdout=subprocess.PIPE, text=True
    ) as launcher:
        try:
            ready = re.search(r"http://\S+", launcher.stdout.readline() if launcher.stdout else "")
            if not ready:
                sys.exit("Graft did not start.")
            print(f"Ready after {time.perf_counter() - start:.1f} s\n")
            yield Server(ready[0], psutil.Process(launcher.pid), one_token_words)
        finally:
            launcher.terminate()
