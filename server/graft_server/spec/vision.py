"""How images enter a decoder."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VisionSpec:
    image_token_id: int
    # What other tables than the embedding look up in place of an image's token, if not that token.
    stand_in_token_id: int | None = None
    # With M-RoPE, whether each of RoPE's frequencies follows time (0), height (1) or width (2).
    mrope_axes: tuple[int, ...] = ()
    # How many of the first layers are followed by a further addition to an image's tokens.
    deepstack_layers: int = 0
    # Layers in which an image's tokens attend to each other both ways.
    bidirectional_layers: tuple[int, ...] = ()
    # Layers that attend to the images, and that text alone skips. With these, an image is a single token.
    cross_attention_layers: tuple[int, ...] = ()
