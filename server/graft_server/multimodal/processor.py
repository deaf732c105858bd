"""The model's own processor from transformers, for images alone."""

import inspect
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from PIL import Image
from torch import Tensor

from graft_common.errors import RefusalError, first_line
from graft_server.multimodal.families import VisionFamily
from graft_server.multimodal.inputs import ImageFile
from graft_server.text.export import load_tokenizer

REMEMBERED_SIZES = 1024


class Replacement(NamedTuple):
    """The text that takes the place of an image's token in a prompt."""

    text: str
    # How many of its tokens are the image's own.
    image_tokens: int


class ImageProcessor:
    """Any thread may call it."""

    def __init__(self, folder: Path, family: VisionFamily, image_token_id: int) -> None:
        try:
            self._processor = processor = load_processor(folder, family.processor)
        except Exception as error:  # Each processor fails in its own way.
            raise RefusalError(f"its processor cannot be loaded ({first_line(error).strip()})") from error
        # A prompt has one for each image. In Gemma 3 it is not the token that the image's features replace.
        self.marker: str = processor.image_token
        self.placeholder = family.placeholder.format(image_token=self.marker)
        self._image_token = processor.tokenizer.convert_ids_to_tokens(image_token_id)
        if not self._image_token:
            raise RefusalError(f"its tokenizer lacks the image token {image_token_id} of config.json")
        self._options = dict(getattr(processor, "images_kwargs", {}))
        self.replacement = lru_cache(REMEMBERED_SIZES)(self._replacement)

    def prepare_text(self, text: str) -> str:
        prepared: str = self._processor.prepare_inputs_layout(text=[text])[1][0]
        return prepared

    def pixels(self, image: ImageFile) -> dict[str, Tensor]:
        with Image.open(image.path) as opened:
            loaded = transformers.image_utils.load_image(opened)
        inputs = self._processor.image_processor([loaded], return_tensors="pt", **self._options)
        return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}

    def grid(self, image: ImageFile) -> tuple[int, int]:
        """The rows and columns of its tokens, in Qwen's models. It is quick enough for the step thread."""
        own = self._processor.image_processor
        side, (least, most) = own.patch_size * own.merge_size, (own.size.shortest_edge, own.size.longest_edge)
        height, width = image.height, image.width
        if own.do_resize:
            resize = inspect.getmodule(own).smart_resize  # type: ignore[union-attr]
            height, width = resize(height, width, side, least, most)
        return height // side, width // side

    def _replacement(self, width: int, height: int) -> Replacement:
        """It depends on the size alone, so a blank image will do, with none of the costly arithmetic."""
        cheaply = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}
        try:
            inputs = self._processor.image_processor(
                [Image.new("RGB", (width, height))], return_tensors="pt", **self._options | cheaply
            )
            text = self._processor.replace_image_token(inputs, image_idx=0)
        except (ValueError, ZeroDivisionError) as error:
            raise RefusalError(
                f"This model's processor does not take an image of {width} by {height} pixels "
                f"({first_line(error)}). Resize or pad it."
            ) from error
        return Replacement(text, text.count(self._image_token))


def load_processor(folder: Path, class_name: str) -> Any:
    """Without its parts for video and audio, which need further packages."""
    whole = getattr(transformers, class_name)

    def check_part(processor: Any, name: str, part: Any) -> Any:
        return part is None or whole.check_argument_for_proper_class(processor, name, part)

    stated, _ = whole.get_processor_dict(folder)
    accepted = inspect.signature(whole.__init__).parameters
    arguments = {name: value for name, value in stated.items() if name in accepted}
    arguments |= dict.fromkeys(whole.get_attributes())
    arguments["tokenizer"] = load_tokenizer(folder, trust_remote_code=False)
    arguments["image_processor"] = transformers.AutoImageProcessor.from_pretrained(
        folder, trust_remote_code=False
    )
    return type(class_name, (whole,), {"check_argument_for_proper_class": check_part})(**arguments)
