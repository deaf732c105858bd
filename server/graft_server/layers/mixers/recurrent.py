"""What the recurrent mixers share: a convolution, and heads with a matrix of state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graft_common.errors import RefusalError
from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import Activation, Op, ScanConfig
from graft_server.layers.binder import Binder
from graft_server.layers.mixers.heads import GroupedHeads
from graft_server.spec.mixers import ScanSpec


@dataclass(frozen=True)
class CausalConv:
    modules: Sequence[str]
    channels: int
    taps: int
    biased: bool
    activation: Activation
    # This rank's channels, in the order of its buffer.
    own: Sequence[range]

    def bind(self, binder: Binder, x: Tensor, out: Tensor) -> Op:
        own = [channel for run in self.own for channel in run]
        weight = binder.checkpoint.parameter(self.modules, "weight", (self.channels, 1, self.taps))
        bias = torch.zeros(self.channels)
        if self.biased:
            bias = binder.checkpoint.parameter(self.modules, "bias", (self.channels,)).float()
        state = binder.state((self.taps - 1) * len(own))
        return binder.kernels.causal_conv1d(
            x, weight[own, 0].T.float(), bias[own], self.activation, state, out
        )


def partitions_of(count: int, what: str, parallel: ParallelState) -> list[range]:
    if count < parallel.tp_size:
        raise RefusalError(
            f"The model's {count} {what} cannot fill {parallel.tp_size} shards: lower --num-shard."
        )
    return parallel.partitions(count)


def per_head(binder: Binder, modules: Sequence[str], name: str, mixer: ScanSpec, own: GroupedHeads) -> Tensor:
    return binder.checkpoint.parameter(modules, name, (mixer.num_heads,))[
        own.heads.start : own.heads.stop
    ].float()


def scan_config(
    binder: Binder,
    modules: Sequence[str],
    mixer: ScanSpec,
    own: GroupedHeads,
    dt_limit: tuple[float, float] = (0, math.inf),
) -> ScanConfig:
    rates, dt_bias = (
        -per_head(binder, modules, "A_log", mixer, own).exp(),
        per_head(binder, modules, "dt_bias", mixer, own),
    )
    return ScanConfig(
        own.bounds, mixer.key_size, mixer.value_size, tuple(rates.tolist()), tuple(dt_bias.tolist()), dt_limit
    )


def shifted(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)
