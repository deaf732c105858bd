"""Multi-head latent attention (MLA), which caches one latent for all heads.

`kv_b_proj` would turn a latent into each head's key and value. Here its key half is absorbed into the
query, and its value half follows the attention. Each half of each head is a projection of its own, so
that an adapter reaches it like any other.
"""

from dataclasses import replace

from torch import Tensor

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import AttentionConfig, Cache, ColumnRun, Op, Weight
from graft_server.layers.binder import Binder, CachePlacement
from graft_server.layers.mixers.heads import features
from graft_server.layers.projections import Outputs, column_parallel, row_parallel
from graft_server.spec.mixers import LatentAttentionSpec
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import ModelLayout, NormLayout, Projection, matrix

# transformers gives these two norms its default, whatever the config says.
NORM_EPSILON = 1e-6


class LatentAttention:
    def __init__(
        self,
        spec: ModelSpec,
        mixer: LatentAttentionSpec,
        layer: int,
        parallel: ParallelState,
        layout: ModelLayout,
    ) -> None:
        names, hidden, heads = spec.names, spec.hidden_size, parallel.heads
        self._spec, self._mixer, self._layer, self._heads = spec, mixer, layer, len(heads)
        self.kv_shape = mixer.kv_shape

        def projection(module: str, total: int, inputs: int, own: range | None = None) -> Projection:
            """Those that every rank has whole may have a bias."""
            part = Outputs(f"self_attn.{module}", total, own or range(total))
            return layout.add(
                *column_parallel(names, layer, [part], inputs), biased=spec.qkv_bias and not own
            )

        def norm(module: str, size: int) -> NormLayout:
            return layout.add_norm(
                names.in_layer(layer, f"self_attn.{module}"), (size,), epsilon=NORM_EPSILON
            )

        rank, nope, size = (
            mixer.q_lora_rank,
            mixer.qk_nope_head_dim,
            mixer.qk_nope_head_dim + mixer.qk_rope_head_dim,
        )
        self._query_latent = (
            (projection("q_a_proj", rank, hidden), norm("q_a_layernorm", rank)) if rank else None
        )
        self._query = projection(
            "q_b_proj" if rank else "q_proj", mixer.num_heads * size, rank or hidden, features(heads, size)
        )
        self._latent = projection("kv_a_proj_with_mqa", self.kv_shape[1], hidden)
        self._latent_norm = norm("kv_a_layernorm", mixer.kv_lora_rank)

        size = nope + mixer.v_head_dim
        modules = names.in_layer(layer, "self_attn.kv_b_proj")
        self._kv_b = own = matrix(
            modules, mixer.num_heads * size, mixer.kv_lora_rank, rows=features(heads, size)
        )
        by_head = [features(range(head, head + 1), size) for head in heads]
        self._keys = [layout.add(replace(own, rows=rows[:nope], absorbed=True)) for rows in by_head]
        self._values = [layout.add(replace(own, rows=rows[nope:])) for rows in by_head]
        shape = hidden, mixer.num_heads * mixer.v_head_dim
        output = row_parallel(names, layer, names.attention_output, shape, features(heads, mixer.v_head_dim))
        self._output = layout.add(output, biased=spec.output_bias)

    def new_cache(self, binder: Binder, placement: CachePlacement) -> Cache:
        return binder.cache(placement, *self.kv_shape, None)

    def bind(self, binder: Binder, x: Tensor, cos_sin: Tensor | None, cache: Cache, out: Tensor) -> list[Op]:
        """To the attention kernel, a head is the features that rotate and then the latent."""
        spec, mixer, kernels, heads = self._spec, self._mixer, binder.kernels, range(self._heads)
        nope, rope, rank, size = (
            mixer.qk_nope_head_dim,
            mixer.qk_rope_head_dim,
            mixer.kv_lora_rank,
            self.kv_shape[1],
        )

        def by_head(name: str, width: int) -> Tensor:
            return binder.buffer(name, len(heads) * width)

        queries, plain, latents = (
            by_head("queries", nope + rope),
            by_head("plain", nope),
            by_head("latents", rank),
        )
        attended, values = by_head("attended", size), by_head("values", mixer.v_head_dim)
        kv, qkv = binder.buffer("kv", size), binder.buffer("qkv", (len(heads) + 2) * size)
        as_key_and_value = [
            run
            for first in (len(heads) * size, (len(heads) + 1) * size)
            for run in (ColumnRun(rank, first, rope), ColumnRun(0, first + rope, rank))
        ]
        config = AttentionConfig((0, len(heads)), spec.attention_scales[self._layer])
        key_weights, value_weights = self._head_weights(binder)
        return [
            *self._project_queries(binder, x, queries),
            kernels.copy_columns(
                queries, [ColumnRun(h * (nope + rope), h * nope, nope) for h in heads], plain
            ),
            kernels.copy_columns(
                queries, [ColumnRun(h * (nope + rope) + nope, h * size, rope) for h in heads], qkv
            ),
            kernels.linear_per_head(plain, key_weights, latents),
            kernels.copy_columns(latents, [ColumnRun(h * rank, h * size + rope, rank) for h in heads], qkv),
            binder.linear(x, self._latent, kv),
            kernels.qk_norm(kv, range(rank), rank, binder.norm(self._latent_norm, spec)),
            kernels.copy_columns(kv, as_key_and_value, qkv),
            kernels.rope_and_cache(qkv, cos_sin, cache, spec.rope_interleaved),
            kernels.attention(qkv, cache, config, attended),
            kernels.copy_columns(
                attended, [ColumnRun(h * size + rope, h * rank, rank) for h in heads], latents
            ),
            kernels.linear_per_head(latents, value_weights, values),
            binder.linear(values, self._output, out),
        ]

    def _project_queries(self, binder: Binder, x: Tensor, out: Tensor) -> list[Op]:
        if not self._query_latent:
            return [binder.linear(x, self._query, out)]
        projection, norm = self._query_latent
        latent = binder.buffer("query latent", projection.outputs)
        return [
            binder.linear(x, projection, latent),
            binder.kernels.norm(latent, None, 1, binder.norm(norm, self._spec), latent),
            binder.linear(latent, self._query, out),
        ]

    def _head_weights(self, binder: Binder) -> tuple[list[Weight], list[Weight]]:
        """Read at once, since a quantized matrix is unpacked whole."""
        heads, nope = binder.checkpoint.matrix(self._kv_b).chunk(self._heads), self._mixer.qk_nope_head_dim
        return (
            [
                binder.pack([own[:nope].T], None, key.module_id)
                for own, key in zip(heads, self._keys, strict=True)
            ],
            [
                binder.pack([own[nope:]], None, value.module_id)
                for own, value in zip(heads, self._values, strict=True)
            ],
        )
