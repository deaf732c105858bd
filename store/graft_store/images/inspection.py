"""Decodes an image once, so that a shard gets only files that are whole and within the limits."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from graft_store.errors import ImageError

# Pillow knows many more, and runs another program for some.
FORMATS = ("JPEG", "PNG", "WebP", "AVIF", "GIF", "BMP", "TIFF")
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)


@dataclass(frozen=True)
class InspectedImage:
    digest: str
    bytes: int
    # Once it is upright.
    width: int
    height: int


def inspect_image(path: Path, max_pixels: int) -> InspectedImage:
    with path.open("rb") as file:
        digest, size = hashlib.file_digest(file, "sha256").hexdigest(), file.tell()
        if size == 0:
            raise ImageError("is empty")
        try:
            return InspectedImage(digest, size, *_decode(file, max_pixels))
        except ImageError:
            raise
        except UnidentifiedImageError:
            names = f"{', '.join(FORMATS[:-1])} or {FORMATS[-1]}"
            raise ImageError(f"is not a {names} file, or its header is damaged. Save it as one") from None
        except Image.DecompressionBombError:
            raise _too_large("far more pixels", max_pixels) from None
        except Exception as error:  # Pillow's decoders raise errors of many kinds.
            raise ImageError(f"is damaged: {error!s:.200}. Send the whole file, or save it again") from None


def _decode(file: BinaryIO, max_pixels: int) -> tuple[int, int]:
    with Image.open(file, formats=FORMATS) as image:
        width, height = image.size
        if width * height > max_pixels:
            raise _too_large(f"{width} x {height} pixels", max_pixels)
        # A JPEG is still read to its end, but at an eighth of its size.
        image.draft(None, (1, 1))
        image.load()
        # What a shard will do, on one pixel.
        ImageOps.exif_transpose(image.crop((0, 0, 1, 1))).convert("RGB")
        is_sideways = image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS_ORIENTATIONS
        return (height, width) if is_sideways else (width, height)


def _too_large(pixels: str, max_pixels: int) -> ImageError:
    return ImageError(f"has {pixels}, but may have {max_pixels} in all (--max-image-pixels). Scale it down")
