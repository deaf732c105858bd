"""Tells an adapter's own tokenizer from the copy of the base's that most trainers save beside it."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from graft_launcher.store.adapter_files import GENERATION_CONFIG, TEMPLATE_FOLDER
from graft_server.errors import RefusalError, first_line


class TextFiles:
    """Each part is empty if the folder does not state it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def differences_from(self, base: "TextFiles") -> list[str]:
        differs = {
            "tokenizer": self.tokenizer and self.tokenizer != base.tokenizer,
            "chat template": self.templates and self.templates != base.templates,
            "stop tokens": (self.stop_ids and self.stop_ids != base.stop_ids)
            or (self.eos_token and self.eos_token != base.eos_token),
        }
        return [part for part in differs if differs[part]]

    @cached_property
    def tokenizer(self) -> str:
        """Written out again, since versions of the library spell one tokenizer in several ways."""
        file = self._folder / "tokenizer.json"
        if not file.exists():
            return ""
        try:
            tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:  # The library raises nothing narrower.
            raise RefusalError(f"{file.name} cannot be read ({first_line(error)}). Save it again.") from error
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return str(tokenizer.to_str())

    @cached_property
    def templates(self) -> dict[str, Any]:
        files = {file.stem: file for file in self._folder.glob(f"{TEMPLATE_FOLDER}/*.jinja")}
        if (default := self._folder / "chat_template.jinja").exists():
            files["default"] = default
        if files:
            return {name: file.read_text("utf-8", errors="replace") for name, file in files.items()}
        stated = self._json("tokenizer_config.json").get("chat_template")
        if isinstance(stated, list):
            return {str(each.get("name")): each.get("template") for each in stated if isinstance(each, dict)}
        return {"default": stated} if stated else {}

    @cached_property
    def stop_ids(self) -> set[str]:
        for name in (GENERATION_CONFIG, "config.json"):
            if (stated := self._json(name).get("eos_token_id")) is not None:
                return set(map(str, stated if isinstance(stated, list) else [stated]))
        return set()

    @cached_property
    def eos_token(self) -> object:
        stated = self._json("tokenizer_config.json").get("eos_token")
        return stated.get("content") if isinstance(stated, dict) else stated

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self._folder / name).read_bytes()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError, RecursionError) as error:
            raise RefusalError(
                f"{name} is not a JSON object ({first_line(error)}). Save it again."
            ) from error
