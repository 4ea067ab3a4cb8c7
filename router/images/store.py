"""Decodes each image once, and remembers what it became.

What a prompt needs of an image is small, and is kept long. Its pixels are large, and are needed
only by a worker that has to encode it. If they have been dropped by then, they are decoded again.
"""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from router.images import decoding
from router.images.frames import FAMILIES
from router.lru import LruCache
from router.settings import RouterSettings
from stage.api import Vision

ResultT = TypeVar("ResultT")
Source = str | bytes  # base64, or a fetched file

_DECODERS = 2  # threads, apart from those that parse bodies, so that text never waits for images
_LAYOUT_BYTES, _HASH_BYTES = 2**24, 128


class Layout(NamedTuple):
    """The frames of an image, which all have one size in tokens."""

    hashes: tuple[bytes, ...]
    height: int
    width: int
    text: str  # that stands for the image in a prompt, with {0} for a frame's tokens
    pixels: int  # of the image as it was sent


class Picture(NamedTuple):
    source: Source
    salt: bytes
    key: bytes
    tenant: str

    @classmethod
    def of(cls, source: Source, salt: bytes, tenant: str) -> "Picture":
        content = source.encode(errors="replace") if isinstance(source, str) else b"\0" + source
        return cls(source, salt, salt + hashlib.sha256(content).digest(), tenant)


class ImageStore:
    def __init__(self, vision: Vision, settings: RouterSettings) -> None:
        self.vision, self.settings = vision, settings
        self._layouts, self._pixels = LruCache(_LAYOUT_BYTES), LruCache(settings.image_cache_bytes)
        self._decoders = ThreadPoolExecutor(_DECODERS, "image decoder")
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_DECODERS))

    def known_layout(self, picture: Picture) -> Layout | None:
        layout: Layout | None = self._layouts.get(picture.key)
        return layout

    async def layout(self, picture: Picture) -> Layout:
        """Decode an image unless it is known, or raise `ValueError`."""
        return await self.run(
            lambda: self.known_layout(picture) or self._decode(picture)[0], picture.tenant
        )

    async def pixels(self, picture: Picture, index: int) -> bytes:
        """Return one frame of an image that has been decoded before."""

        def decode() -> list[bytes]:
            return self._pixels.get(picture.key) or self._decode(picture)[1]

        frames: list[bytes] = self._pixels.get(picture.key) or await self.run(
            decode, picture.tenant
        )
        return frames[index]

    async def run(self, work: Callable[[], ResultT], tenant: str) -> ResultT:
        """Each tenant has only so much in the decoders' queue that the others soon get a turn."""
        async with self._turns[tenant]:
            return await asyncio.get_running_loop().run_in_executor(self._decoders, work)

    def _decode(self, picture: Picture) -> tuple[Layout, list[bytes]]:
        source, side = picture.source, self.vision.token_side
        file = decoding.from_base64(source) if isinstance(source, str) else source
        image = decoding.to_rgb(decoding.open_image(file, self.settings.max_image_pixels))
        frames, text = FAMILIES[self.vision.family].cut(image, self.vision)
        width, height = (length // side for length in frames[0].size)
        # A tower leaves out any edge that is narrower than a patch.
        pixels = [frame.crop((0, 0, width * side, height * side)).tobytes() for frame in frames]
        heading = b"%b %d %d " % (picture.salt, height, width)
        hashes = tuple(hashlib.sha256(heading + each).digest() for each in pixels)
        layout = Layout(hashes, height, width, text, image.width * image.height)
        self._layouts.put(picture.key, layout, len(hashes) * _HASH_BYTES)
        self._pixels.put(picture.key, pixels, sum(map(len, pixels)))
        return layout, pixels
