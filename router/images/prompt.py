"""Puts the images of one request into its prompt."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from router.errors import ContextLengthError, refusal
from router.images.fetching import Fetcher
from router.images.frames import FAMILIES
from router.images.store import ImageStore, Layout, Picture
from router.text.conversation import IMAGE_STAND_IN, ImagePart
from router.text.tokenizer import Tokenizer
from stage.api import Frame

Hold = Callable[[int], None]  # counts bytes among those of the bodies being read

_MAX_DECODED = 32  # times the pixels of the largest image, in one request


class UnreadImagesError(Exception):
    """A body has images that must first be read, which its thread cannot wait for."""

    def __init__(self, read: Callable[[Hold], Awaitable[None]]) -> None:
        self.read = read


class Media(NamedTuple):
    frames: tuple[Frame, ...] = ()
    pixels: Sequence[Callable[[], Awaitable[bytes]]] = ()  # of each frame
    held_bytes: int = 0  # of the files from which those come


class ImagePrompt:
    """It lasts for one request, whose body is parsed again once its new images have been read."""

    def __init__(self, store: ImageStore, tokenizer: Tokenizer, tenant: str = "") -> None:
        self._store, self._vision, self._tenant = store, store.vision, tenant
        self._placeholder = tokenizer.id_to_token(store.vision.token)
        self._read: dict[str, tuple[Picture, Layout]] = {}  # by the source that the body gives
        # Each frame's picture, its index there, and the placeholders that come before its own.
        self._frames: list[tuple[Picture, Layout, int, int]] = []
        self._placeholders = 0

    def expand(self, text: str, parts: Sequence[ImagePart], salt: bytes, max_tokens: int) -> str:
        """Replace each image in a rendered chat with the text of its frames."""
        if len(parts) > (limit := self._store.settings.max_images):
            raise refusal(f"{parts[limit].place} is over the limit of {limit} images in a request")
        if unread := {p.source: p for p in parts if not self._is_known(p, salt)}:
            raise UnreadImagesError(partial(self._read_all, [*unread.values()], salt, max_tokens))
        *pieces, rest = IMAGE_STAND_IN.split(text)
        texts, markup, seen = list[str](), FAMILIES[self._vision.family].markup, 0
        for before, number in zip(pieces[::2], pieces[1::2], strict=True):
            picture, layout = self._read[(part := parts[int(number)]).source]
            before, length = before.removesuffix(markup), layout.height * layout.width
            seen += before.count(self._placeholder)  # a user may have written one
            for index in range(len(layout.hashes)):
                self._frames.append((picture, layout, index, seen))
                seen += length
            _check_room(seen, max_tokens, part)
            texts += before, layout.text.format(self._placeholder * length)
        self._placeholders = seen + rest.count(self._placeholder)
        return "".join([*texts, rest])

    def locate(self, tokens: Sequence[int]) -> Media:
        """Find the frames among the tokens of the text that `expand` has made."""
        wanted, (each, pairs) = self._vision.token, self._vision.costs
        places = [at for at, token in enumerate(tokens) if token == wanted]
        if len(places) != self._placeholders:
            raise refusal("messages: the tokenizer does not keep this model's image token whole")
        frames, pixels = [], []
        for picture, layout, index, before in self._frames:
            frame = Frame(layout.hashes[index], places[before], layout.height, layout.width)
            frames.append(frame._replace(cost=frame.length * (each + pairs * frame.length)))
            pixels.append(partial(self._store.pixels, picture, index))
        held = sum(len(picture.source) for picture, _ in self._read.values())
        return Media(tuple(frames), pixels, held)

    def _is_known(self, part: ImagePart, salt: bytes) -> bool:
        """A URL's image is never known, since it may have changed."""
        if part.source not in self._read and not part.is_url:
            picture = Picture.of(part.source, salt, self._tenant)
            if layout := self._store.known_layout(picture):
                self._read[part.source] = picture, layout
        return part.source in self._read

    async def _read_all(
        self, parts: list[ImagePart], salt: bytes, max_tokens: int, hold: Hold
    ) -> None:
        """Read images one at a time, so that requests take turns and a refusal comes early."""
        store, linked = self._store, [part for part in parts if part.is_url]
        fetched = await Fetcher(store.settings, hold).fetch(linked) if linked else []
        files, tokens, pixels = dict(zip(linked, fetched, strict=True)), 0, 0
        for part in parts:
            hashing = partial(Picture.of, files.get(part, part.source), salt, self._tenant)
            picture = await store.run(hashing, self._tenant)
            try:
                layout = await store.layout(picture)
            except ValueError as error:
                raise refusal(f"{part.place} {error}") from None
            self._read[part.source] = picture, layout
            tokens += len(layout.hashes) * layout.height * layout.width
            _check_room(tokens, max_tokens, part)
            if (pixels := pixels + layout.pixels) > _MAX_DECODED * store.settings.max_image_pixels:
                raise refusal(f"{part.place} gives the request too many pixels; scale images down")


def _check_room(tokens: int, max_tokens: int, part: ImagePart) -> None:
    if tokens > max_tokens:
        raise ContextLengthError(max_tokens, None, None, part.place.partition(".")[0])
