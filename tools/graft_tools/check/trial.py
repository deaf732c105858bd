"""Loads adapters with the code that serves them, on a base model that is never loaded itself."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import torch

from graft_common.errors import LaunchError, RefusalError
from graft_server.adapters.changes import BaseModel
from graft_server.adapters.loader import load_adapter
from graft_server.adapters.medusa import is_medusa_alone
from graft_server.adapters.peft.reader import read_adapter
from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.selection.selector import choose_kernels
from graft_server.layers.vocabulary import resolve_weight_tying
from graft_server.models.config import read_config
from graft_server.models.factory import new_model, open_checkpoint
from graft_server.multimodal.tower import VisionTower
from graft_server.pooling.config import MODULES
from graft_server.spec.model import ModelSpec
from graft_server.text.export import export_tokenizer
from graft_server.text.tokenizer_cache import TokenizerCache
from graft_server.weights.checkpoint import Checkpoint
from graft_store.cache.adapters import CachedAdapter
from graft_store.models.sources import ModelFiles
from graft_tools.check.description import describe_changes, describe_heads
from graft_tools.check.lorax import lorax_differences
from graft_tools.check.verdict import Verdict


class WeightsNeededError(Exception):
    pass


class AbsentCheckpoint(Checkpoint):
    """Stands in until an adapter turns out to need the base's weights, which plain LoRA never does."""

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        raise WeightsNeededError


class Trial:
    def __init__(self, model: ModelFiles, trust_remote_code: bool = False) -> None:
        self._model = model
        self._config = read_config(model.folder, trust_remote_code=trust_remote_code)
        self._kernels = choose_kernels("auto", torch.device("cpu"), self._config.dtype, 1).kernels
        self._without_weights = self._base(self._config.spec, AbsentCheckpoint())
        self._exports = tempfile.TemporaryDirectory()
        exports, purpose = Path(self._exports.name), self._config.export_options
        export_tokenizer(model.folder, exports, purpose, trust_remote_code=trust_remote_code)
        self._tokenizers = TokenizerCache(model.folder, exports, purpose)

    def judge(self, adapter_id: str, adapter: CachedAdapter) -> Verdict:
        try:
            try:
                verdict = self._load(adapter_id, adapter.folder, self._without_weights)
            except WeightsNeededError:
                verdict = self._load(adapter_id, adapter.folder, self._with_weights)
        except RefusalError as error:
            verdict = Verdict(adapter_id, loads=False, refusal=str(error))
        return replace(verdict, digest=adapter.digest)

    def _load(self, adapter_id: str, folder: Path, base: BaseModel) -> Verdict:
        if is_medusa_alone(folder):
            loaded = load_adapter(folder, base, self._kernels)
            return Verdict(
                adapter_id,
                loads=True,
                memory_bytes=loaded.nbytes,
                changes=describe_heads(loaded),
                warnings=loaded.warnings,
            )
        config, changes = read_adapter(folder, base)
        # Only the weights show whether a head that the config ties really is tied.
        if (
            base is self._without_weights
            and base.spec.tie_word_embeddings
            and (changes.embedding or changes.head)
        ):
            raise WeightsNeededError
        loaded = load_adapter(folder, base, self._kernels, self._tokenizers)
        own_text = (loaded.text.differences if loaded.text else []) + ["pooling"] * (
            folder / MODULES
        ).exists()
        own_parts = [f"its own {part}" for part in own_text]
        return Verdict(
            adapter_id,
            loads=True,
            memory_bytes=loaded.nbytes,
            changes=describe_changes(config, changes, base) + describe_heads(loaded) + own_parts,
            warnings=loaded.warnings,
            differs_from_lorax=lorax_differences(folder, config, changes, base, own_text),
        )

    @cached_property
    def _with_weights(self) -> BaseModel:
        self._model.fetch_weights()
        try:
            checkpoint = open_checkpoint(self._model.folder, self._config)
            return self._base(resolve_weight_tying(self._config.spec, checkpoint), checkpoint)
        except RefusalError as error:  # No fault of the adapter's.
            raise LaunchError(str(error)) from None

    def _base(self, spec: ModelSpec, checkpoint: Checkpoint) -> BaseModel:
        layout = new_model(replace(self._config, spec=spec), ParallelState(0, (0, spec.num_heads))).layout
        if spec.vision:
            # A server that cannot build the tower serves text, and ignores an adapter's weights for it.
            with suppress(RefusalError):
                VisionTower(self._model.folder, self._config.model_type).add_to(layout)
        return BaseModel(self._model.id, spec, layout, checkpoint)
