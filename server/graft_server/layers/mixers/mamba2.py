"""Mamba-2. Ranks split it by head."""

from torch import Tensor

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import Op
from graft_server.layers.binder import Binder
from graft_server.layers.mixers.heads import GroupedHeads, features
from graft_server.layers.mixers.recurrent import CausalConv, partitions_of, per_head, scan_config, shifted
from graft_server.layers.projections import Outputs, column_parallel, row_parallel
from graft_server.layers.split_norm import SplitNorm
from graft_server.spec.mixers import Mamba2Spec
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import ModelLayout


class Mamba2:
    def __init__(
        self, spec: ModelSpec, mixer: Mamba2Spec, layer: int, parallel: ParallelState, layout: ModelLayout
    ) -> None:
        names, hidden, root = spec.names, spec.hidden_size, mixer.module
        ranks = partitions_of(mixer.num_heads, "Mamba heads", parallel)
        self._own = own = GroupedHeads(ranks[parallel.tp_rank], mixer.num_heads // mixer.num_groups)
        self._spec, self._mixer, self._modules = spec, mixer, names.in_layer(layer, root)

        module = f"{root}.in_proj"
        values = Outputs(module, mixer.num_heads * mixer.value_size, features(own.heads, mixer.value_size))
        keys = Outputs(module, mixer.num_groups * mixer.key_size, features(own.groups, mixer.key_size))
        steps = Outputs(module, mixer.num_heads, own.heads)
        z, x, b, c, dt = column_parallel(names, layer, [values, values, keys, keys, steps], hidden)
        self._qkv, self._gates = layout.add(c, b, x, biased=mixer.bias), layout.add(z, dt, biased=mixer.bias)
        self._conv = CausalConv(
            names.in_layer(layer, f"{root}.conv1d"),
            mixer.conv_channels,
            mixer.conv_kernel,
            mixer.conv_bias,
            mixer.conv_activation,
            [shifted(keys.own, values.total + keys.total), shifted(keys.own, values.total), values.own],
        )
        partitions = [features(heads, mixer.value_size) for heads in ranks]
        self._norm = SplitNorm(
            names.in_layer(layer, f"{root}.norm"),
            values.total // mixer.num_groups,
            partitions,
            parallel,
            layout,
        )
        output = row_parallel(names, layer, f"{root}.out_proj", (hidden, values.total), values.own)
        self._output = layout.add(output, biased=mixer.bias)

    def bind(self, binder: Binder, x: Tensor, out: Tensor) -> list[Op]:
        mixer, kernels, own = self._mixer, binder.kernels, self._own
        width = len(own.heads) * mixer.value_size
        raw, qkv = (binder.buffer(name, self._qkv.outputs) for name in ("raw qkv", "qkv"))
        gates, mixed = binder.buffer("scan gates", self._gates.outputs), binder.buffer("attended", width)
        config = scan_config(binder, self._modules, mixer, own, mixer.dt_limit)
        skip = per_head(binder, self._modules, "D", mixer, own).tolist()
        return [
            binder.linear(x, self._qkv, raw),
            binder.linear(x, self._gates, gates),
            self._conv.bind(binder, raw, qkv),
            kernels.mamba2_scan(
                qkv, gates[:, width:], skip, config, binder.state(width * mixer.key_size), mixed
            ),
            kernels.gate(gates[:, :width], "silu", mixed, mixed),
            *self._norm.bind(binder, self._spec, mixed),
            binder.linear(mixed, self._output, out),
        ]
