"""Reads a little of a large file on the Hub, without downloading the rest."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import IO, Any

import huggingface_hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

SKIP_BYTES = 2**20


@contextmanager
def open_remote(url: str, token: str | None, offset: int) -> Iterator[IO[bytes]]:
    headers = build_hf_headers(token=token) | {"Range": f"bytes={offset}-", "Accept-Encoding": "identity"}
    timeout = huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
    session = huggingface_hub.get_session()
    with session.stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
        hf_raise_for_status(response)
        opened = io.BufferedReader(_Chunks(response.iter_bytes()))
        # A mirror may ignore the range.
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            for skipped in range(0, offset, SKIP_BYTES):
                opened.read(min(SKIP_BYTES, offset - skipped))
        yield opened


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._left))
        buffer[:count], self._left = self._left[:count], self._left[count:]
        return count
