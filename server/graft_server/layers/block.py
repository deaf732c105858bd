"""One layer of a model."""

from graft_server.layers.attention import Attention
from graft_server.layers.mlp import DenseMlp, ExpertMlp
from graft_server.models.spec import Spec
from graft_server.ranks import Ranks
from graft_server.weights.layout import Layout


class Block:
    def __init__(self, spec: Spec, layer: int, ranks: Ranks, layout: Layout) -> None:
        names = spec.names
        self.attention_norm = layout.add_norm(names.in_layer(layer, names.attention_norm))
        self.attention = Attention(spec, layer, ranks, layout)
        self.mlp_norm = layout.add_norm(names.in_layer(layer, names.mlp_norm))
        self.mlp = (
            ExpertMlp(spec, names.experts, layer, ranks, layout)
            if names.experts
            else DenseMlp(spec, layer, ranks, layout)
        )
