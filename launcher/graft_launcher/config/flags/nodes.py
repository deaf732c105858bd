"""Tensor and pipeline parallelism across machines."""

from dataclasses import dataclass
from typing import Annotated

from graft_launcher.config.flags.declaration import Section

nodes = Section.NODES.flag


@dataclass(frozen=True, repr=False)
class NodeFlags:
    nnodes: Annotated[int, nodes("How many machines serve the model together.", min=1)] = 1
    node_rank: Annotated[int, nodes("This node's rank. Node 0 plans the memory and serves HTTP.", min=0)] = 0
    master_addr: Annotated[str | None, nodes("The address or name of node 0.")] = None
    master_port: Annotated[int, nodes("Node 0's port for the other nodes.", min=1, max=65535)] = 29500
    node_secret: Annotated[
        str | None,
        nodes(
            "A shared secret of 16 or more characters, from which the nodes derive their TLS keys. "
            "NODE_SECRET is safer."
        ),
    ] = None
    pipeline_stages: Annotated[
        int | None,
        nodes(
            "The pipeline parallel size. The shards within a stage are tensor parallel. Default: --nnodes.",
            min=1,
        ),
    ] = None
