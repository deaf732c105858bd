"""Image files as cameras, scanners and editors write them."""

import base64
import io

import numpy as np
from PIL import ExifTags, Image


def noise(width=48, height=32, seed=0, mode="RGB"):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 4), np.uint8)
    return Image.fromarray(pixels).convert(mode)


def saved(image, kind="PNG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(file, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def files_as_people_send_them():
    more_frames = {"save_all": True, "append_images": [noise(seed=1)]}
    return {
        "JPEG": saved(noise(), "JPEG", progressive=True),
        "JPEG on its side": saved(noise(), "JPEG", orientation=6),
        "JPEG mirrored": saved(noise(), "JPEG", orientation=2),
        "JPEG with a preview": saved(noise(), "MPO", orientation=8, **more_frames),
        "CMYK": saved(noise(mode="CMYK"), "JPEG"),
        "grey": saved(noise(mode="L"), "JPEG"),
        "alpha": saved(noise(mode="RGBA")),
        "grey with alpha": saved(noise(mode="LA")),
        "palette": saved(noise(mode="P"), transparency=0),
        "WebP": saved(noise(mode="RGBA"), "WEBP", orientation=5),
        "AVIF": saved(noise(), "AVIF", orientation=6),
        "animated GIF": saved(noise(), "GIF", **more_frames),
        "BMP": saved(noise(), "BMP"),
        "fax": saved(noise(mode="1"), "TIFF", orientation=6, compression="group4"),
    }
