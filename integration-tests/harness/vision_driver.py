"""Drives a shard with images in this process, and compares what it gives with transformers and PEFT."""

import functools
import itertools
from dataclasses import dataclass

from PIL import Image

from graft_server.models.config import read_config
from graft_server.multimodal.inputs import ImageFile
from graft_server.text.export import export_tokenizer
from harness.checkpoints import write_adapter
from harness.driver import Driver, Generation
from harness.expected import reference_model
from harness.vision import picture, processor_of, with_images


@dataclass
class ImageGeneration(Generation):
    # With a placeholder for each image.
    text: str = ""


class VisionModel:
    def __init__(self, folder, model):
        """Adapters and images are written to the folder."""
        self._folder, self._names, self.model = folder, itertools.count(), model
        self._processor = processor_of(model)
        self.reference = functools.cache(functools.partial(reference_model, model))
        export_tokenizer(model, folder / "tokenizer", read_config(model).export_options)

    @functools.cached_property
    def adapter(self):
        """On every linear layer of the tower, the projector and the decoder."""
        return self.write_adapter()

    def write_adapter(self, **config):
        return write_adapter(self._folder / f"adapter{next(self._names)}", self.model, **config)

    def driver(self, **options):
        return Driver(self.model, tokenizer_folder=self._folder / "tokenizer", **options)

    def image(self, width, height, seed=0):
        path = self._folder / f"{width}x{height}-{seed}.png"
        picture(width, height, seed).save(path)
        return ImageFile(path, path.name, width, height)

    def request(self, driver, text, images, handle=0):
        """`{}` in the text stands for an image."""
        vision = driver.shard.vision
        text = text.replace("{}", vision.placeholder)
        prompt, spans = driver.shard.expand_prompt(text, images, True, None)
        scores = not vision.spec.cross_attention_layers
        return ImageGeneration(prompt, handle, images=spans, scores_prompt=scores, text=text)

    def assert_agrees(self, request, adapter=None, **options):
        images = [Image.open(span.image.path) for span in request.images]
        prompt, reference = with_images(self.reference(adapter), self._processor, request.text, images)
        assert request.prompt == prompt
        request.assert_agrees(reference, **options)
