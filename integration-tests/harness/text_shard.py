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
        tokenizer, stated = self.tokenizer(adapter), self.settings[adapter]["pooling_input"]
        prompt = stated["default_prompt"] if stated else ""
        if stated:
            cut = stated["truncation"]
            tokenizer.enable_truncation(cut["max_tokens"], direction="left" if cut["left"] else "right")
        rows = [StepRow(index, 0, tokenizer.encode(prompt + text).ids) for index, text in enumerate(texts)]
        # With the token before it.
        length = len(tokenizer.encode(prompt, add_special_tokens=False)) + 1 if prompt else 0
        fields = {"task": "embed", "instruction_length": length}
        added = [NewRequest(row.request, adapter, prompt_length=len(row.tokens), **fields) for row in rows]
        results = self._shard.runner.run(Step(rows, added))
        return torch.tensor([result.values for result in results])
