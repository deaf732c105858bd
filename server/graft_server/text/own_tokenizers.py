"""Adapters' tokenizers. Each distinct one is built once, in another process: that takes a second or
two, which would stall steps, and the files are not ours to trust.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from functools import cached_property
from pathlib import Path
from typing import Any

from graft_server.errors import RefusalError
from graft_server.text.files import read_object
from graft_server.weights.json_files import read_json

VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "spiece.model",
    "vocab.json",
    "vocab.txt",
)
COMPANIONS = ("merges.txt", "added_tokens.json", "special_tokens_map.json")
CONFIG = "tokenizer_config.json"
# Settings that do not change how one text is split.
IRRELEVANT = (
    "chat_template",
    "auto_map",
    "model_max_length",
    "max_length",
    "padding_side",
    "truncation_side",
)
BUILD_SECONDS = 120
KEPT_UNUSED = 16


class Export:
    """What `export_tokenizer` wrote."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / "tokenizer.json"
        self.digest = hashlib.sha256(self.file.read_bytes()).hexdigest()
        self.settings: dict[str, Any] = read_json(folder / "text.json")


class OwnTokenizers:
    def __init__(self, model_folder: Path, base_export: Path) -> None:
        self.base = Export(base_export)
        self._model_folder = model_folder
        self._work_folder = base_export
        self._lock = threading.Lock()
        # An export stays on disk while an adapter refers to it, or while it is among the recent ones.
        self._alive: weakref.WeakValueDictionary[str, Export] = weakref.WeakValueDictionary()
        self._recent: deque[Export] = deque(maxlen=KEPT_UNUSED)
        self._building = threading.Lock()

    def of(self, folder: Path) -> Export:
        if not any((folder / name).exists() for name in (*VOCABULARIES, *COMPANIONS, CONFIG)):
            return self.base
        files = self._files(folder)
        key = _key(files)
        if key == self._base_key:
            return self.base
        if export := self._find(key):
            return export
        with self._building:
            export = self._find(key) or self._build(files)
            with self._lock:
                self._alive[key] = export
                self._recent.append(export)
        return export

    @cached_property
    def _base_key(self) -> str:
        return _key(self._files(self._model_folder))

    def _find(self, key: str) -> Export | None:
        with self._lock:
            return self._alive.get(key)

    def _files(self, folder: Path) -> dict[str, bytes]:
        """The base's stand in for what the adapter lacks, but vocabularies are never mixed."""
        has_vocabulary = any((folder / name).exists() for name in VOCABULARIES)
        sources = [folder] if has_vocabulary and (folder / CONFIG).exists() else [self._model_folder, folder]
        config = {key: value for source in sources for key, value in read_object(source / CONFIG).items()}
        # Paths in a config could name any file on this machine.
        kept = {
            key: config[key]
            for key in config
            if key not in IRRELEVANT and not key.endswith(("_file", "_files"))
        }
        files = {CONFIG: json.dumps(kept, sort_keys=True).encode()}
        for source in [folder] if has_vocabulary else sources:
            for name in (*VOCABULARIES, *COMPANIONS):
                if (source / name).exists():
                    files[name] = (source / name).read_bytes().removeprefix(b"\xef\xbb\xbf")
        return files

    def _build(self, files: dict[str, bytes]) -> Export:
        work = Path(tempfile.mkdtemp(dir=self._work_folder))
        try:
            with tempfile.TemporaryDirectory(dir=work) as staged:
                for name, content in files.items():
                    Path(staged, name).write_bytes(content)
                shutil.copyfile(self._model_folder / "config.json", Path(staged, "config.json"))
                _export_apart(staged, work)
            export = Export(work)
        except BaseException:
            shutil.rmtree(work)
            raise
        weakref.finalize(export, shutil.rmtree, work, ignore_errors=True)
        return export


def _export_apart(staged: str, output: Path) -> None:
    command = [sys.executable, "-P", "-m", "graft_server.text", staged, str(output)]
    try:
        ended = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=BUILD_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise RefusalError(f"The tokenizer takes over {BUILD_SECONDS} s to load. Save it again.") from None
    if ended.returncode:
        raise RefusalError(
            ended.stdout.strip().replace(staged, "the adapter") or "The tokenizer is damaged. Save it again."
        )


def _key(files: dict[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(name.encode() + hashlib.sha256(files[name]).digest())
    return digest.hexdigest()
