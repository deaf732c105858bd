"""The limits on images, and where they may be fetched from."""

from dataclasses import dataclass
from typing import Annotated, Literal

from graft_common.sizes import GIB
from graft_launcher.config.flags.declaration import SIZE, Section
from graft_store.settings import (
    DEFAULT_IMAGE_TIMEOUT_SECONDS,
    DEFAULT_MAX_IMAGE_BYTES,
    DEFAULT_MAX_IMAGE_PIXELS,
)

# Beyond this, Pillow takes an image for an attack.
PILLOWS_MOST_PIXELS = 89_000_000

images = Section.IMAGES.flag


@dataclass(frozen=True, repr=False)
class ImageFlags:
    max_images: Annotated[
        int, images("The most images in a request. With 0, the vision tower is not loaded.", min=0)
    ] = 16
    max_image_size: Annotated[int, images("The largest image file.", **SIZE)] = DEFAULT_MAX_IMAGE_BYTES
    max_image_pixels: Annotated[
        int, images("The most pixels in an image.", min=1, max=PILLOWS_MOST_PIXELS)
    ] = DEFAULT_MAX_IMAGE_PIXELS
    image_space: Annotated[
        int, images("What the images of all open requests may take. Further ones get status 429.", **SIZE)
    ] = GIB
    image_urls: Annotated[
        Literal["public", "none"],
        images("Which addresses images are fetched from, beside those of --image-network."),
    ] = "public"
    image_network: Annotated[
        list[str] | None,
        images("An address or a network, such as 10.1.0.0/16, that images may be fetched from."),
    ] = None
    image_timeout_s: Annotated[
        float, images("The longest that fetching an image may take, with its redirects.", min=0.1)
    ] = DEFAULT_IMAGE_TIMEOUT_SECONDS
