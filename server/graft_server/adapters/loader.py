"""From an adapter's files to this rank's share of it, packed for the kernels, with its heads and settings."""

from dataclasses import replace
from pathlib import Path

from graft_server.adapters.changes import AdapterChanges, BaseModel
from graft_server.adapters.heads import adapter_heads
from graft_server.adapters.loaded import LoadedAdapter, TowerChanges
from graft_server.adapters.medusa import is_medusa_alone, load_medusa
from graft_server.adapters.merging import Merge, read_merge
from graft_server.adapters.peft.reader import read_adapter
from graft_server.adapters.sharding.adapter import shard_adapter
from graft_server.adapters.sharding.vocabulary import row_biases
from graft_server.kernels.interface import Kernels
from graft_server.pooling.config import read_pooling_config
from graft_server.text.adapter_tokenizer import read_adapter_tokenizer
from graft_server.text.generation_config import read_suppressed_tokens
from graft_server.text.tokenizer_cache import TokenizerCache


def load_adapter(
    files: Path | Merge, base: BaseModel, kernels: Kernels, tokenizers: TokenizerCache | None = None
) -> LoadedAdapter:
    """Only rank 0 has the tokenizers. A merge takes all but its weights from its first adapter."""
    folder = files.folders[0] if isinstance(files, Merge) else files
    changes = _read_changes(files, base)
    pooling = read_pooling_config(folder)
    heads = adapter_heads(changes, pooling, folder, base)
    medusa = load_medusa(folder, base.spec, changes, kernels)
    generates = heads.generates if heads else base.spec.task == "generate"
    text = None
    if tokenizers:
        # The base's prompts and limits go with its task.
        inherited = None if changes.task else tokenizers.options.pooling_input
        options = replace(
            tokenizers.options, generates=generates, pooling_input=pooling.input if pooling else inherited
        )
        text = read_adapter_tokenizer(folder, changes.vocab_size, tokenizers, options)
    tensors = shard_adapter(changes, base)
    return LoadedAdapter(
        kernels.pack_adapter(tensors),
        changes.vocab_size,
        bool(tensors.head) or changes.vocab_size != base.spec.vocab_size,
        changes.invocation_tokens,
        changes.warnings,
        row_biases(changes.head, changes.vocab_size, base),
        text,
        heads,
        read_suppressed_tokens(folder, changes.vocab_size) if generates else None,
        medusa,
        TowerChanges(changes.tower_parameters, changes.image_refusal)
        if changes.changes_tower(base)
        else None,
    )


def _read_changes(files: Path | Merge, base: BaseModel) -> AdapterChanges:
    if isinstance(files, Merge):
        return read_merge(files, base)
    return AdapterChanges(base.spec.vocab_size) if is_medusa_alone(files) else read_adapter(files, base)[1]
