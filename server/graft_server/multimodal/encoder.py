"""Encodes requests' images, one at a time and in pieces, on behalf of the step thread."""

import logging
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import NamedTuple

import torch

from graft_common.errors import first_line
from graft_server.adapters.loaded import LoadedAdapter
from graft_server.multimodal.encoder_cache import EncoderCache
from graft_server.multimodal.families import EncodedImage
from graft_server.multimodal.inputs import ImageSpan
from graft_server.multimodal.mrope import MropePositions
from graft_server.multimodal.pieces import Piecewise
from graft_server.multimodal.processor import ImageProcessor
from graft_server.multimodal.request_images import RequestImage, RequestImages
from graft_server.multimodal.tower import VisionTower
from graft_server.spec.vision import VisionSpec

# How many images have their pixels ready or under way: the tower's and the next.
PREPROCESSED_IMAGES = 2

logger = logging.getLogger(__name__)


class _Running(NamedTuple):
    request: RequestImages
    image: RequestImage
    pieces: Piecewise[EncodedImage]


class ImageEncoder:
    def __init__(
        self,
        spec: VisionSpec,
        processor: ImageProcessor,
        tower: VisionTower,
        cache: EncoderCache,
        kv_dtype: torch.dtype,
    ) -> None:
        self._spec, self._processor, self._tower, self._cache = spec, processor, tower, cache
        self._dtype = kv_dtype if spec.cross_attention_layers else torch.float32
        self._preprocessing = ThreadPoolExecutor(1, thread_name_prefix="image processor")
        # The requests that may hold encoded images.
        self._started: set[RequestImages] = set()
        self._running: _Running | None = None

    def add(
        self, spans: Sequence[ImageSpan], cached_tokens: int, adapter: LoadedAdapter | None
    ) -> RequestImages:
        mrope = None
        if self._spec.mrope_axes:
            mrope = MropePositions(spans, [self._processor.grid(span.image) for span in spans])
        return RequestImages(self._spec, spans, cached_tokens, adapter, mrope)

    def drop(self, request: RequestImages) -> None:
        if self._running and self._running.request is request:
            self._running.pieces.cancel()
            self._running = None
        for image in request.needed:
            if image.pixels:
                image.pixels.cancel()
        self._started.discard(request)
        request.needed, request.adapter = [], None

    def encode(self, requests: Sequence[RequestImages], seconds: float, waits: bool) -> None:
        """Goes on with these, in order. Unless it `waits`, it returns as soon as pixels are not ready."""
        deadline = time.monotonic() + seconds
        for request in requests:
            # What requests hold stays bounded, and those that have started never wait for others.
            if (
                request not in self._started
                and sum(it.nbytes for it in self._started) < self._cache.max_bytes
            ):
                self._started.add(request)
        started = [request for request in requests if request in self._started]
        if requests and not started and waits:
            time.sleep(seconds)
        while self._advance(started, deadline, waits) and time.monotonic() < deadline:
            pass
        self._unencoded(started)

    def finish(self, request: RequestImages) -> None:
        """For a row that has come before this rank is ready, since the router hears from one rank only."""
        if not request.unencoded:
            return
        self._started.add(request)
        while request.unencoded:
            self._advance([request], math.inf, waits=True)
        # The file of a cancelled request may be gone. Any other failure would let the ranks differ.
        if request.failure and all(image.span.image.path.exists() for image in request.needed):
            raise RuntimeError(request.failure)

    def _advance(self, requests: Sequence[RequestImages], deadline: float, waits: bool) -> bool:
        """Whether it has come to the end of an image."""
        unencoded = self._unencoded(requests)
        if not unencoded:
            return False
        request, image = self._running[:2] if self._running else unencoded[0]
        try:
            if not self._running:
                assert image.pixels
                patience_s = None if deadline == math.inf else max(0, deadline - time.monotonic()) * waits
                if not wait([image.pixels], patience_s).done:
                    return False
                encode = partial(self._tower.encode, image.pixels.result(), request.adapter)
                self._running = _Running(request, image, Piecewise(encode))
            if not (encoded := self._running.pieces.resume(deadline)):
                return False
            image.encoded = self._checked(encoded, image)
            self._cache.put(image.key, image.encoded)
        except Exception as error:  # One image's failure, of whatever kind, must not end the others' steps.
            if not isinstance(error, FileNotFoundError):
                logger.exception("An image could not be encoded")
            request.failure = f"An image could not be encoded: {first_line(error)}"
        self._running = image.pixels = None
        return True

    def _unencoded(self, requests: Sequence[RequestImages]) -> list[tuple[RequestImages, RequestImage]]:
        """Takes what it can from the cache, and has the next images' pixels prepared."""
        unencoded = []
        for request in requests:
            for image in request.unencoded:
                is_running = self._running and self._running.image is image
                if not is_running and (encoded := self._cache.get(image.key)):
                    image.encoded, image.pixels = encoded, None
                else:
                    unencoded.append((request, image))
        for _, image in unencoded[:PREPROCESSED_IMAGES]:
            image.pixels = image.pixels or self._preprocessing.submit(
                self._processor.pixels, image.span.image
            )
        return unencoded

    def _checked(self, encoded: EncodedImage, image: RequestImage) -> EncodedImage:
        rows, length = len(encoded.features), image.span.length
        if not self._spec.cross_attention_layers and rows != length:
            # Text may lie between an image's tiles. Only then is it worth asking the processor.
            file = image.span.image
            if rows != (tokens := self._processor.replacement(file.width, file.height).image_tokens):
                raise ValueError(
                    f"the vision tower gives {rows} tokens and the processor {tokens}. Check that the "
                    "processor's config belongs to this model."
                )
        return encoded._replace(features=encoded.features.to(self._dtype))
