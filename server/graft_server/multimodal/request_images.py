"""One request's images, and what they add to each step that it is in."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from graft_server.adapters.loaded import LoadedAdapter
from graft_server.kernels.batch import BidirectionalSpan, BlockTables, CrossAttentionRow, ImageBatch
from graft_server.kernels.transfer import upload
from graft_server.multimodal.families import EncodedImage
from graft_server.multimodal.inputs import ImageSpan
from graft_server.multimodal.mrope import MropePositions
from graft_server.spec.vision import VisionSpec


@dataclass(eq=False)
class RequestImage:
    span: ImageSpan
    # In the encoder cache.
    key: Hashable
    pixels: Future[dict[str, Tensor]] | None = None
    encoded: EncodedImage | None = None


class RequestImages:
    def __init__(
        self,
        spec: VisionSpec,
        spans: Sequence[ImageSpan],
        cached_tokens: int,
        adapter: LoadedAdapter | None,
        mrope: MropePositions | None,
    ) -> None:
        self._spec, self._mrope, self._first_image = spec, mrope, spans[0].start
        # None unless it changes what an image is encoded to.
        self.adapter = adapter if adapter and adapter.tower else None
        tower = self.adapter and self.adapter.tower
        # Those that some token has yet to read.
        self.needed = [
            RequestImage(span, (span.image.cache_key, tower and tower.identity))
            for span in spans
            if span.end > cached_tokens or spec.cross_attention_layers
        ]
        self.failure = tower.refusal if tower else ""

    @property
    def unencoded(self) -> list[RequestImage]:
        return [] if self.failure else [image for image in self.needed if not image.encoded]

    @property
    def affects_decode(self) -> bool:
        return bool(self._mrope or self._spec.cross_attention_layers)

    @property
    def nbytes(self) -> int:
        return sum(image.encoded.features.nbytes for image in self.needed if image.encoded)

    def add_row(
        self, tokens: list[int], start: int, tables: BlockTables, token_ids: list[int], batch: ImageBatch
    ) -> None:
        """For the sequence's `tokens` from `start` on, which are the last of the step's `token_ids`."""
        end = len(tokens)
        # From a place in the sequence to one in the step.
        shift = len(token_ids) - end
        if self._mrope:
            places = range(max(start, self._first_image), end)
            batch.mrope_tokens += range(places.start + shift, places.stop + shift)
            batch.mrope_positions += map(self._mrope.of, places)
        if self.failure:
            return
        if self._spec.cross_attention_layers:
            self._add_cross_attention(range(start, end), shift, batch)
            return
        for image in self.needed:
            span, first = image.span, max(start, image.span.start)
            own = [
                place + shift
                for place in range(first, min(end, span.end))
                if tokens[place] == self._spec.image_token_id
            ]
            if not own:
                continue
            assert image.encoded
            features = image.encoded.features[tokens[span.start : first].count(self._spec.image_token_id) :]
            batch.embeddings.append((upload(torch.tensor(own), features.device), features[: len(own)]))
            if self._spec.stand_in_token_id is not None:
                for index in own:
                    token_ids[index] = self._spec.stand_in_token_id
            if self._spec.bidirectional_layers:
                if len(own) < span.length:
                    raise ValueError("a row cuts an image whose tokens attend both ways")
                batch.bidirectional_spans.append(BidirectionalSpan(own[0], span.length, span.start, tables))
        self.needed = [image for image in self.needed if image.span.end > end]

    def _add_cross_attention(self, places: range, shift: int, batch: ImageBatch) -> None:
        """A token reads the last run of adjacent images before it. Before the first, it reads every tile."""
        encoded = [(image.span.start, image.encoded) for image in self.needed if image.encoded]
        cuts = [start for start, _ in encoded if places.start < start < places.stop]
        for first, end in pairwise([places.start, *cuts, places.stop]):
            earlier = [(start, image) for start, image in encoded if start <= first]
            key_values = [
                image.features[..., : image.own_patches, :]
                for distance, (start, image) in enumerate(reversed(earlier))
                if start + distance == earlier[-1][0]
            ] or [image.features for _, image in encoded]
            tokens = slice(first + shift, end + shift)
            batch.cross_attention_rows.append(CrossAttentionRow(tokens, key_values, not earlier))
