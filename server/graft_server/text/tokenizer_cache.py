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
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from graft_common.errors import RefusalError
from graft_common.files import read_json, read_object
from graft_server.text.files import COMPANIONS, CONFIG, VOCABULARIES, clean_bytes, is_spare
from graft_server.text.options import ExportOptions

# Settings that do not change how one text is split.
IRRELEVANT = ("chat_template", "auto_map", "max_length", "padding_side")
# These matter only where texts are cut to be pooled.
TRUNCATION = ("model_max_length", "truncation_side")
BUILD_SECONDS = 120
KEPT_UNUSED = 16


class ExportedTokenizer:
    """What `export_tokenizer` wrote."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / "tokenizer.json"
        self.digest = hashlib.sha256(self.file.read_bytes()).hexdigest()
        self.settings: dict[str, Any] = read_json(folder / "text.json")


class TokenizerCache:
    def __init__(self, model_folder: Path, base_export: Path, options: ExportOptions) -> None:
        self.base = ExportedTokenizer(base_export)
        self.options = replace(options, base_adds_bos=self.base.settings["adds_bos"])
        self._model_folder = model_folder
        self._work_folder = base_export
        self._lock = threading.Lock()
        # An export stays on disk while an adapter refers to it, or while it is among the recent ones.
        self._alive: weakref.WeakValueDictionary[str, ExportedTokenizer] = weakref.WeakValueDictionary()
        self._recent: deque[ExportedTokenizer] = deque(maxlen=KEPT_UNUSED)
        self._building = threading.Lock()

    def get(self, folder: Path, options: ExportOptions) -> ExportedTokenizer:
        """`options` are this cache's, with what the adapter changes."""
        has_files = any((folder / name).exists() for name in (*VOCABULARIES, *COMPANIONS, CONFIG))
        if not has_files and options.pooling_input == self.options.pooling_input:
            return self.base
        files = self._files(folder, options)
        key = _key(files, options)
        if key == self._base_key:
            return self.base
        if export := self._find(key):
            return export
        with self._building:
            export = self._find(key) or self._build(files, options)
            with self._lock:
                self._alive[key] = export
                self._recent.append(export)
        return export

    @cached_property
    def _base_key(self) -> str:
        return _key(self._files(self._model_folder, self.options), self.options)

    def _find(self, key: str) -> ExportedTokenizer | None:
        with self._lock:
            return self._alive.get(key)

    def _files(self, folder: Path, options: ExportOptions) -> dict[str, bytes]:
        """The base's stand in for what the adapter lacks, but vocabularies are never mixed."""
        has_vocabulary = any((folder / name).exists() for name in VOCABULARIES)
        sources = [folder] if has_vocabulary and (folder / CONFIG).exists() else [self._model_folder, folder]
        config = {key: value for source in sources for key, value in read_object(source / CONFIG).items()}
        irrelevant = IRRELEVANT + TRUNCATION * (options.generates and not options.pooling_input)
        # Paths in a config could name any file on this machine.
        kept = {
            key: config[key]
            for key in config
            if key not in irrelevant and not key.endswith(("_file", "_files"))
        }
        files = {}
        for source in [folder] if has_vocabulary else sources:
            for name in (*VOCABULARIES, *COMPANIONS):
                if (source / name).exists() and not is_spare(source / name):
                    files[name] = clean_bytes(source / name)
        if not files.keys() & set(VOCABULARIES):
            # Only the model's own code reads its vocabulary, and that never runs for an adapter.
            files["tokenizer.json"] = self.base.file.read_bytes()
            kept |= {"tokenizer_class": "TokenizersBackend"}
            kept.pop("auto_map", None)
        return {CONFIG: json.dumps(kept, sort_keys=True).encode()} | files

    def _build(self, files: dict[str, bytes], options: ExportOptions) -> ExportedTokenizer:
        work = Path(tempfile.mkdtemp(dir=self._work_folder))
        try:
            with tempfile.TemporaryDirectory(dir=work) as staged:
                for name, content in files.items():
                    Path(staged, name).write_bytes(content)
                shutil.copyfile(self._model_folder / "config.json", Path(staged, "config.json"))
                _export_apart(staged, work, options)
            export = ExportedTokenizer(work)
        except BaseException:
            shutil.rmtree(work)
            raise
        weakref.finalize(export, shutil.rmtree, work, ignore_errors=True)
        return export


def _export_apart(staged: str, output: Path, options: ExportOptions) -> None:
    command = [sys.executable, "-P", "-m", "graft_server.text", staged, str(output)]
    try:
        ended = subprocess.run(
            command, input=options.to_json(), capture_output=True, text=True, timeout=BUILD_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise RefusalError(f"The tokenizer takes over {BUILD_SECONDS} s to load. Save it again.") from None
    if ended.returncode:
        raise RefusalError(
            ended.stdout.strip().replace(staged, "the adapter") or "The tokenizer is damaged. Save it again."
        )


def _key(files: dict[str, bytes], options: ExportOptions) -> str:
    digest = hashlib.sha256(options.to_json().encode())
    for name in sorted(files):
        digest.update(name.encode() + hashlib.sha256(files[name]).digest())
    return digest.hexdigest()
