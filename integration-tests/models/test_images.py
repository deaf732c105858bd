"""Images through a shard in this process, against transformers with PEFT."""

import functools
import itertools

import pytest
from PIL import Image

from graft_server.models.config import read_config
from graft_server.multimodal.inputs import ImageFile
from graft_server.text.export import export_tokenizer
from harness.checkpoints import write_adapter
from harness.driver import Driver, Generation, random_tokens
from harness.expected import reference_model
from harness.vision import VISION_FAMILIES, picture, processor_of, with_images, write_vision_model


class VisionModel:
    """A family's tiny checkpoint, with an adapter on every linear layer."""

    def __init__(self, folder, family):
        self._folder, self._names = folder, itertools.count()
        self.model = write_vision_model(folder / "model", family)
        self.adapter = self.write_adapter()
        self._processor = processor_of(self.model)
        self._scores_prompt = family != "mllama"
        self.reference = functools.cache(functools.partial(reference_model, self.model))
        export_tokenizer(self.model, folder / "tokenizer", read_config(self.model).export_options)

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
        text = text.replace("{}", driver.shard.vision.placeholder)
        prompt, spans = driver.shard.expand_prompt(text, images, True, None)
        request = Generation(prompt, handle, images=spans, scores_prompt=self._scores_prompt)
        request.text = text
        return request

    def assert_agrees(self, request, adapter=None, **options):
        images = [Image.open(span.image.path) for span in request.images]
        prompt, reference = with_images(self.reference(adapter), self._processor, request.text, images)
        assert request.prompt == prompt
        request.assert_agrees(reference, **options)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda family: VisionModel(tmp_path_factory.mktemp(family), family))


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_images_and_text_share_steps_with_and_without_an_adapter(tiny, family):
    own = tiny(family)
    driver = own.driver()
    handle = driver.install(own.adapter)
    wide, tall, small = own.image(61, 23), own.image(30, 50, 1), own.image(9, 8, 2)
    plain = own.request(driver, "Look: {} and {}{} What differs?", [wide, tall, small])
    adapted = own.request(driver, "{}Is it {}?", [tall, wide], handle)
    text = Generation(random_tokens(40), handle)

    driver.generate([plain, text, adapted], chunk=11)

    own.assert_agrees(plain)
    own.assert_agrees(adapted, own.adapter)
    text.assert_agrees(own.reference(own.adapter))
