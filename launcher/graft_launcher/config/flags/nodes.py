"""Tensor and pipeline parallelism across machines."""

from dataclasses import dataclass
from typing import Annotated

from graft_launcher.config.flags.declaration import Section

nodes = Section.NODES.flag


@dataclass(frozen=True, repr=False)
class NodeFlags:
    nnodes: Annotated[int, nodes("How many machines serve the model together.", min=1)] = 1
    node_rank: Annotated[
        int, nodes("Which of them this is. Node 0 plans, and takes the requests.", min=0)
    ] = 0
    master_addr: Annotated[str | None, nodes("The address or name of node 0.")] = None
    master_port: Annotated[int, nodes("Where node 0 listens for the others.", min=1, max=65535)] = 29500
    node_secret: Annotated[
        str | None, nodes("The same 16 or more characters on every node. NODE_SECRET is safer.")
    ] = None
    pipeline_stages: Annotated[
        int | None,
        nodes(
            "Groups of shards that take the layers in turn. Each splits its layers. Default: --nnodes.",
            min=1,
        ),
    ] = None
