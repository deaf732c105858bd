"""RMSNorm and LayerNorm, of whole rows or of each head."""

from torch import Tensor

from graft_server.kernels.interface import NormWeights
from graft_server.kernels.reference.adapter import AdapterMasks


def normalize(x: Tensor, size: int, norm: NormWeights, adapter_masks: AdapterMasks) -> Tensor:
    """Each run of `size` features in a row is normalised alone."""
    x = x.float().view(len(x), x.shape[1] // size, size)
    if norm.centered:
        x = x - x.mean(dim=-1, keepdim=True)
    x = x * (x.square().mean(dim=-1, keepdim=True) + norm.epsilon).rsqrt()
    y = x * norm.weight.view(-1, size)
    if norm.bias is not None:
        y += norm.bias.view(-1, size)
    for adapter, used in adapter_masks:
        for own in adapter.tensors.loras.get(norm.module_id, ()):
            assert own and own.gain is not None and own.shift is not None
            y[used] = x[used] * own.gain.view(-1, size) + own.shift.view(-1, size)
    return y.flatten(1)
