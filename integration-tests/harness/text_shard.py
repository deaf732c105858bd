"""A shard in this process with its exported tokenizer, which reads text as the router would."""

import itertools
import json
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer

from graft_server.models.config import read_config
from graft_server.text.export import export_tokenizer
from graft_server.worker.plan import Plan
from graft_server.worker.shard import Shard
from graft_server.worker.step import NO_ADAPTER, NewRequest, Step, StepRow


class TextShard:
    def __init__(self, model, config_override=None):
        config = read_config(model)
        self._exports = tempfile.TemporaryDirectory()
        folder = Path(self._exports.name)
        export_tokenizer(model, folder, config.export_options, config_override)
        plan = Plan(str(model), "", "float32", "auto", (0, config.spec.num_heads), 4, 512, 512)
        self._shard = Shard(plan, model, torch.device("cpu"), tokenizer_folder=folder)
        self._handles = itertools.count(1)
        self._files = {NO_ADAPTER: folder / "tokenizer.json"}
        # By adapter, as in text.json.
        self.settings = {NO_ADAPTER: json.loads((folder / "text.json").read_text())}

    def install(self, adapter):
        handle = next(self._handles)
        text = self._shard.prepare_adapter(handle, adapter).text
        self._shard.runner.run(Step(installed_adapters=[handle]))
        self._files[handle] = text.tokenizer.file if text.tokenizer else self._files[NO_ADAPTER]
        self.settings[handle] = text.settings
        return handle

    def tokenizer(self, adapter=NO_ADAPTER):
        return Tokenizer.from_file(str(self._files[adapter]))

    def embed(self, texts, adapter=NO_ADAPTER):
        tokenizer, stated = self.tokenizer(adapter), self.settings[adapter]["embedding_input"]
        if stated:
            direction = "left" if stated["truncate_left"] else "right"
            tokenizer.enable_truncation(stated["max_tokens"], direction=direction)
            texts = [stated["prefix"] + text for text in texts]
        rows = [StepRow(index, 0, tokenizer.encode(text).ids) for index, text in enumerate(texts)]
        added = [
            NewRequest(row.request, adapter, prompt_length=len(row.tokens), task="embed") for row in rows
        ]
        results = self._shard.runner.run(Step(rows, added))
        return torch.tensor([result.values for result in results])
