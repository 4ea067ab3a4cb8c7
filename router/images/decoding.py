"""From a file as people save it to plain RGB. A `ValueError` says what is wrong with the image."""

import base64
import io
from contextlib import suppress
from urllib.parse import unquote

from PIL import Image, ImageOps

_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"
_MAX_SIDE = 2**16 - 1  # since scaling takes about 50 bytes for each pixel of a side, and the GIL


def from_base64(source: str) -> bytes:
    """Return the file in a data URL or in bare base64, of either alphabet and padded or not."""
    try:
        return base64.b64decode(unquote(source.rpartition(",")[2]) + "==", altchars=b"-_")
    except ValueError:
        raise ValueError("is not valid base64") from None


def open_image(file: bytes, max_pixels: int) -> Image.Image:
    """Read only the header, so that a small file cannot claim much memory."""
    too_large = ValueError(f"has more than the limit of {max_pixels} pixels; scale it down")
    try:
        image = Image.open(io.BytesIO(file), formats=_FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except Exception:  # Pillow's readers raise many kinds
        problem = f"is no whole file of {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}"
        raise ValueError(problem if file else "is empty") from None
    if image.width * image.height > max_pixels:
        raise too_large
    if max(image.size) > _MAX_SIDE:
        raise ValueError(f"has a side of more than {_MAX_SIDE} pixels; crop it")
    return image


def to_rgb(image: Image.Image) -> Image.Image:
    """Decode the first frame, turn it upright, and put what is transparent on white."""
    try:
        image.load()
    except Exception:
        raise ValueError("is cut short or damaged") from None
    with suppress(Exception):  # a viewer too shows a picture whose EXIF data is broken
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # `convert` would clip its 16 bits
        image = image.point(lambda value: value / 257)
        if "transparency" in image.info:
            image.info["transparency"] //= 257
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGB", image.size, "white")
    white.paste(layer := image.convert("RGBA"), mask=layer)
    return white
