"""The ops by which images enter a decoder. Other steps leave them out, and so stay one native call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from graft_server.kernels.batch import ForwardBatch, ImageBatch
from graft_server.kernels.interface import Adapter, AttentionConfig, Batch, Cache, Kernels, Op
from graft_server.kernels.transfer import upload
from graft_server.layers.rope import Rope


@dataclass(frozen=True)
class ImageOp:
    run: Callable[[ImageBatch, Batch], None]

    def __call__(self, batch: Batch) -> None:
        """Without images it has nothing to do."""


def for_text(kernels: Kernels, ops: Sequence[Op]) -> Op:
    return kernels.sequence([op for op in ops if not isinstance(op, ImageOp)])


def for_images(kernels: Kernels, ops: Sequence[Op], images: Callable[[], ImageBatch]) -> Op:
    """`images` gives those of the step that is running."""

    def given_images(op: ImageOp) -> Op:
        return lambda batch: op.run(images(), batch)

    return kernels.sequence([given_images(op) if isinstance(op, ImageOp) else op for op in ops])


def merge_embeddings(residual: Tensor) -> ImageOp:
    def run(images: ImageBatch, batch: Batch) -> None:
        for tokens, features in images.embeddings:
            residual[tokens] = features[:, 0]

    return ImageOp(run)


def add_deepstack(residual: Tensor, layer: int) -> ImageOp:
    def run(images: ImageBatch, batch: Batch) -> None:
        for tokens, features in images.embeddings:
            residual[tokens] += features[:, 1 + layer]

    return ImageOp(run)


def mrope_cos_sin(rope: Rope, axes: Sequence[int], cos_sin: Tensor) -> ImageOp:
    """Overwrites the angles of the tokens whose positions are not their places in the sequence."""
    device = cos_sin.device
    inv_freq, axis_of_frequency = (
        torch.tensor(rope.inv_freq, device=device),
        torch.tensor(axes, device=device),
    )

    def run(images: ImageBatch, batch: Batch) -> None:
        if images.mrope_tokens:
            tokens = upload(torch.tensor(images.mrope_tokens), device)
            theta = upload(torch.tensor(images.mrope_positions), device)[:, axis_of_frequency] * inv_freq
            cos_sin[tokens] = torch.cat([theta.cos(), theta.sin()], dim=1) * rope.attention_scaling

    return ImageOp(run)


def attend_both_ways(
    kernels: Kernels, qkv: Tensor, cache: Cache, config: AttentionConfig, out: Tensor
) -> ImageOp:
    """After the causal attention, each image attends again as a row of its own that is not causal."""
    both_ways = replace(config, causal=False)

    def run(images: ImageBatch, batch: Batch) -> None:
        for first, length, start, block_tables in images.bidirectional_spans:
            row: ForwardBatch[Adapter] = ForwardBatch()
            row.add_row([0] * length, start, block_tables)
            kernels.attention(qkv[first:], cache, both_ways, out[first:])(kernels.prepare_batch(row))

    return ImageOp(run)
