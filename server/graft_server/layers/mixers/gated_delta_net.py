"""The linear attention of Qwen3-Next and Qwen3.5. Ranks split it by key head."""

from itertools import accumulate

import torch
from torch import Tensor

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import ColumnRun, Op
from graft_server.layers.binder import Binder
from graft_server.layers.mixers.heads import GroupedHeads, features
from graft_server.layers.mixers.recurrent import CausalConv, partitions_of, scan_config, shifted
from graft_server.layers.projections import Outputs, column_parallel, row_parallel
from graft_server.spec.mixers import GatedDeltaNetSpec
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import ModelLayout, Projection


class GatedDeltaNet:
    def __init__(
        self,
        spec: ModelSpec,
        mixer: GatedDeltaNetSpec,
        layer: int,
        parallel: ParallelState,
        layout: ModelLayout,
    ) -> None:
        names, hidden, root = spec.names, spec.hidden_size, mixer.module
        groups = partitions_of(mixer.num_groups, "linear key heads", parallel)[parallel.tp_rank]
        heads = mixer.num_heads // mixer.num_groups
        self._own = GroupedHeads(features(groups, heads), heads)
        self._spec, self._mixer, self._modules = spec, mixer, names.in_layer(layer, root)
        key, value = mixer.key_size, heads * mixer.value_size
        # One group's share of q, k and v, and of z, b and a.
        self._widths = (key, key, value), (value, heads, heads)

        def projection(modules: list[str], widths: tuple[int, ...]) -> Projection:
            parts = [
                Outputs(f"{root}.in_proj_{module}", mixer.num_groups * width, features(groups, width))
                for module, width in zip(modules, widths, strict=True)
            ]
            return layout.add(*column_parallel(names, layer, parts, hidden))

        self._inputs = (
            [projection(["qkvz", "ba"], (2 * key + 2 * value, 2 * heads))]
            if mixer.interleaved
            else [projection(["qkv"] * 3, self._widths[0]), projection(["z", "b", "a"], self._widths[1])]
        )
        own_keys, own_values, keys = features(groups, key), features(groups, value), mixer.num_groups * key
        self._conv = CausalConv(
            names.in_layer(layer, f"{root}.conv1d"),
            mixer.conv_channels,
            mixer.conv_kernel,
            False,
            mixer.conv_activation,
            [own_keys, shifted(own_keys, keys), shifted(own_values, 2 * keys)],
        )
        self._norm = layout.add_norm(names.in_layer(layer, f"{root}.norm"), (mixer.value_size,), offset=0)
        shape = hidden, mixer.num_groups * value
        self._output = layout.add(row_parallel(names, layer, f"{root}.out_proj", shape, own_values))

    def bind(self, binder: Binder, x: Tensor, out: Tensor) -> list[Op]:
        mixer, kernels, groups = self._mixer, binder.kernels, len(self._own.groups)
        raw, qkv = (binder.buffer(name, groups * sum(self._widths[0])) for name in ("raw qkv", "qkv"))
        gates = binder.buffer("scan gates", groups * sum(self._widths[1]))
        z, beta, dt = torch.split(gates, [groups * width for width in self._widths[1]], dim=1)
        mixed = binder.buffer("attended", z.shape[1])
        config, state = (
            scan_config(binder, self._modules, mixer, self._own),
            binder.state(z.shape[1] * mixer.key_size),
        )
        return [
            *self._project(binder, x, raw, gates),
            self._conv.bind(binder, raw, qkv),
            kernels.gated_delta_rule(qkv, dt, beta, config, state, mixed),
            kernels.qk_norm(mixed, range(z.shape[1]), mixer.value_size, binder.norm(self._norm, self._spec)),
            kernels.gate(z, "silu", mixed, mixed),
            binder.linear(mixed, self._output, out),
        ]

    def _project(self, binder: Binder, x: Tensor, qkv: Tensor, gates: Tensor) -> list[Op]:
        if not self._mixer.interleaved:
            return [binder.linear(x, self._inputs[0], qkv), binder.linear(x, self._inputs[1], gates)]
        groups, widths = len(self._own.groups), [*self._widths[0], *self._widths[1]]
        targets = [
            first for own in self._widths for first in accumulate([0, *(groups * w for w in own[:-1])])
        ]
        runs: list[list[ColumnRun]] = [[], []]
        source = 0
        for parts in (range(4), range(4, 6)):
            for group in range(groups):
                for part in parts:
                    runs[part // 3].append(
                        ColumnRun(source, targets[part] + group * widths[part], widths[part])
                    )
                    source += widths[part]
        both = binder.buffer("interleaved", source)
        return [
            binder.linear(x, self._inputs[0], both),
            binder.kernels.copy_columns(both, runs[0], qkv),
            binder.kernels.copy_columns(both, runs[1], gates),
        ]
