"""From an adapter's files to this rank's share of it, packed for the kernels."""

from pathlib import Path

from graft_server.adapters.changes import BaseModel
from graft_server.adapters.loaded import LoadedAdapter
from graft_server.adapters.merging import Merge, read_merge
from graft_server.adapters.peft.reader import read_adapter
from graft_server.adapters.sharding.adapter import shard_adapter
from graft_server.adapters.sharding.vocabulary import row_biases
from graft_server.kernels.interface import Kernels


def load_adapter(files: Path | Merge, base: BaseModel, kernels: Kernels) -> LoadedAdapter:
    changes = read_merge(files, base) if isinstance(files, Merge) else read_adapter(files, base)[1]
    tensors = shard_adapter(changes, base)
    changes_head = bool(tensors.head) or changes.vocab_size != base.spec.vocab_size
    packed = kernels.pack_adapter(tensors)
    return LoadedAdapter(
        packed,
        changes.vocab_size,
        changes_head,
        changes.invocation_tokens,
        changes.warnings,
        row_biases(changes.head, changes.vocab_size, base),
    )
