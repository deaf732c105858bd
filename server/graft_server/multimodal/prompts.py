"""Turns a prompt with a placeholder for each image into tokens, and finds each image's span."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from tokenizers import Tokenizer

from graft_common.errors import RefusalError
from graft_server.multimodal.footprint import MAX_IMAGE_TOKENS
from graft_server.multimodal.inputs import ImageFile, ImageSpan
from graft_server.multimodal.processor import ImageProcessor
from graft_server.spec.model import ModelSpec

KEPT_TOKENIZERS = 4


class PromptExpander:
    """Any thread may call it."""

    def __init__(self, processor: ImageProcessor, spec: ModelSpec) -> None:
        assert spec.vision
        self._processor, self._image_token_id = processor, spec.vision.image_token_id
        # The kernels look no further ahead than a window reaches back.
        windows = [spec.sliding_windows[layer] for layer in spec.vision.bidirectional_layers]
        self._longest_span = min(filter(None, windows), default=None)
        self._tokenizer = lru_cache(KEPT_TOKENIZERS)(Tokenizer.from_file)

    def expand(
        self, text: str, images: Sequence[ImageFile], add_special_tokens: bool, tokenizer_file: Path
    ) -> tuple[list[int], list[ImageSpan]]:
        processor = self._processor
        first, *rest = processor.prepare_text(text).split(processor.marker)
        if len(rest) != len(images):
            raise RefusalError(
                f"The prompt has {processor.marker} {len(rest)} times for {len(images)} images. Remove it "
                "from the text, and check that the chat template writes it once for each image."
            )
        replacements = [processor.replacement(image.width, image.height) for image in images]
        expanded = first + "".join(each.text + after for each, after in zip(replacements, rest, strict=True))
        # Unlike `encode`, this lets go of the GIL.
        (encoding,) = self._tokenizer(str(tokenizer_file)).encode_batch_fast(
            [expanded], add_special_tokens=add_special_tokens
        )
        tokens: list[int] = encoding.ids
        places = [place for place, token in enumerate(tokens) if token == self._image_token_id]
        if len(places) != sum(each.image_tokens for each in replacements):
            raise RefusalError(
                f"The prompt's image tokens (id {self._image_token_id}) do not match its images. Remove that "
                "token from the text, and check that the adapter's tokenizer has it."
            )
        spans, used = [], 0
        for image, (_, count) in zip(images, replacements, strict=True):
            self._check_length(image, count)
            spans.append(ImageSpan(image, places[used], places[used + count - 1] + 1 - places[used]))
            used += count
        return tokens, spans

    def _check_length(self, image: ImageFile, tokens: int) -> None:
        if not tokens:
            raise RefusalError(f"An image of {image.width} by {image.height} pixels has no tokens. Pad it.")
        if tokens > MAX_IMAGE_TOKENS:
            raise RefusalError(
                f"An image of {image.width} by {image.height} pixels has {tokens} tokens, and at most "
                f"{MAX_IMAGE_TOKENS} are served. Send a smaller one."
            )
        if self._longest_span and tokens > self._longest_span:
            raise RefusalError(
                f"An image of {tokens} tokens is longer than this model's sliding window of "
                f"{self._longest_span}, which is not served. Lower max_soft_tokens in the processor's config."
            )
