"""What a node believes that it serves. Node 0 admits only nodes that believe the same."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from graft_common.weight_files import weight_files
from graft_launcher.config.flags.model import ExecutionFlags
from graft_launcher.config.flags.nodes import NodeFlags
from graft_launcher.planning.plan import served_dtype
from graft_proto.shard_pb2 import Description

# Reading whole files would double the time of a start, and a fine-tune differs all over.
SAMPLES, SAMPLE_BYTES = 256, 4096
DIGITS = 12

View = dict[str, str]


def own_view(
    execution: ExecutionFlags,
    nodes: NodeFlags,
    shards: int,
    description: Description,
    folder: Path,
    commit: str | None,
) -> View:
    """Without a commit to stand for the weights, they must be in the folder."""
    config = hashlib.sha256((folder / "config.json").read_bytes()).hexdigest()
    view = {
        "version": description.version,
        "model": f"{description.model_type} with config {config[:DIGITS]}",
        "revision": commit[:DIGITS] if commit else f"files {_fingerprint(folder)[:DIGITS]}",
        "device": description.device_type,
        "--nnodes": str(nodes.nnodes),
        "--num-shard": str(shards),
        "--model-impl": description.model_impl,
    }
    if description.model_impl == "transformers":
        # Node 0's plan must not make another node run code that its own flags forbid.
        view["--trust-remote-code"] = str(execution.trust_remote_code).lower()
    # Another node may leave these to the plan.
    if nodes.node_rank == 0 or execution.dtype:
        view["--dtype"] = served_dtype(execution, description)
    if nodes.node_rank == 0 or execution.quantize:
        view["--quantize"] = execution.quantize or "none"
    if nodes.node_rank == 0 or nodes.pipeline_stages:
        view["--pipeline-stages"] = str(nodes.pipeline_stages or nodes.nnodes)
    return view


def disagreement(first: Mapping[str, str], other: Mapping[str, str], rank: int) -> str | None:
    # In node 0's order, since a protobuf map has none.
    keys = [key for key in {**first, **other} if key in other and first.get(key) != other[key]]
    if not keys:
        return None
    theirs, ours = (", ".join(f"{key} {view.get(key)}" for key in keys) for view in (other, first))
    return f"it has {theirs}, but node 0 has {ours}. Start node {rank} with node 0's Graft, model and flags."


def _fingerprint(folder: Path) -> str:
    digest = hashlib.sha256()
    names = {file.name for file in folder.iterdir()}
    for name in sorted(names.intersection(weight_files(names, folder))):
        file = folder / name
        size = file.stat().st_size
        digest.update(os.fsencode(f"{file.name}\0{size}\0"))
        with file.open("rb", buffering=0) as reader:
            for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
                digest.update(os.pread(reader.fileno(), SAMPLE_BYTES, offset))
    return digest.hexdigest()
