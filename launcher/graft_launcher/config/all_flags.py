"""All groups of flags together, for the code that hands each part its own."""

from dataclasses import dataclass
from typing import Any

from graft_launcher.config.flags.adapters import AdapterFlags
from graft_launcher.config.flags.batching import BatchingFlags
from graft_launcher.config.flags.declaration import (
    build_group,
    declared_flags,
)
from graft_launcher.config.flags.images import ImageFlags
from graft_launcher.config.flags.lorax import IgnoredFlags, RefusedFlags
from graft_launcher.config.flags.model import ModelFlags
from graft_launcher.config.flags.nodes import NodeFlags
from graft_launcher.config.flags.openai import OpenAiFlags
from graft_launcher.config.flags.server import CorsFlags, LimitFlags, ServerFlags
from graft_launcher.config.flags.telemetry import TelemetryFlags
from graft_launcher.config.plan_flags import PlanFlags


@dataclass(frozen=True, repr=False)
class Flags:
    model: ModelFlags
    server: ServerFlags
    adapters: AdapterFlags
    openai: OpenAiFlags
    limits: LimitFlags
    images: ImageFlags
    batching: BatchingFlags
    nodes: NodeFlags
    telemetry: TelemetryFlags
    cors: CorsFlags
    ignored: IgnoredFlags
    refused: RefusedFlags

    @classmethod
    def from_values(cls, **values: Any) -> "Flags":
        if unknown := values.keys() - declared_flags(cls).keys():
            raise TypeError(f"These are not flags: {', '.join(sorted(unknown))}")
        flags: Flags = build_group(cls, values)
        return flags

    def for_planning(self) -> PlanFlags:
        return PlanFlags(
            self.model.execution, self.nodes, self.limits, self.batching, self.adapters.memory, self.images
        )
