"""The groups of flags that decide the plan."""

from dataclasses import dataclass

from graft_launcher.config.flags.adapters import AdapterMemoryFlags
from graft_launcher.config.flags.batching import BatchingFlags
from graft_launcher.config.flags.images import ImageFlags
from graft_launcher.config.flags.model import ExecutionFlags
from graft_launcher.config.flags.nodes import NodeFlags
from graft_launcher.config.flags.server import LimitFlags


@dataclass(frozen=True, repr=False)
class PlanFlags:
    execution: ExecutionFlags
    nodes: NodeFlags
    limits: LimitFlags
    batching: BatchingFlags
    adapter_memory: AdapterMemoryFlags
    images: ImageFlags
