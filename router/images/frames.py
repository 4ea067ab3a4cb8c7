"""How each family scales an image, cuts it into frames, and writes those into a prompt.

The sizes are those of transformers' processors, which cannot be used here since they import torch.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from PIL import Image

from stage.api import Vision

_MAX_ASPECT = 200  # of an image for Qwen
_MAX_EDGE = 4096  # of an image for Idefics3
_AROUND = "<fake_token_around_image>"

Frames = list[Image.Image]
Size = tuple[int, int]  # width and height


class Family(NamedTuple):
    markup: str  # that its chat template writes for an image
    # It returns the frames and the text that replaces the markup, with {0} for a frame's tokens.
    cut: Callable[[Image.Image, Vision], tuple[Frames, str]]


def _cut_for_idefics(image: Image.Image, vision: Vision) -> tuple[Frames, str]:
    """Cut a large image into tiles, row by row, and follow them with a small view of all of it."""
    side, tiles, text = vision.frame_side, [], ""
    if edge := vision.longest_edge:
        size = _with_longer_side(image.size, edge, lambda other: other + other % 2)
        size = _with_longer_side(size, _MAX_EDGE, int) if edge > _MAX_EDGE else size
        image = image.resize(size, vision.resample)
    if vision.splits:
        edge = math.ceil(max(image.size) / side) * side
        size = _with_longer_side(image.size, edge, lambda n: math.ceil(max(1, n) / side) * side)
        image = image.resize(size, vision.resample)
    if vision.splits and image.size != (side, side):
        for row, column in product(range(image.height // side), range(image.width // side)):
            left, top = column * side, row * side
            tiles.append(image.crop((left, top, left + side, top + side)))
            text += f"{_AROUND}<row_{row + 1}_col_{column + 1}>{{0}}"
            text += "\n" * (left + side == image.width)
        text += "\n"
    whole = image.resize((side, side), vision.resample)
    return [*tiles, whole], f"{text}{_AROUND}<global-img>{{0}}{_AROUND}"


def _with_longer_side(size: Size, longer: int, round_other: Callable[[int], int]) -> Size:
    aspect = size[0] / size[1]
    if aspect >= 1:
        return longer, max(1, round_other(int(longer / aspect)))
    return max(1, round_other(int(longer * aspect))), longer


def _cut_for_gemma(image: Image.Image, vision: Vision) -> tuple[Frames, str]:
    whole = image.resize((vision.frame_side, vision.frame_side), vision.resample)
    return [whole], "\n\n<start_of_image>{0}<end_of_image>\n\n"


def _cut_for_qwen(image: Image.Image, vision: Vision) -> tuple[Frames, str]:
    """Keep an image's size as far as whole tokens and the limits on its area allow."""
    if max(image.size) > _MAX_ASPECT * min(image.size):
        raise ValueError(f"has one side over {_MAX_ASPECT} times as long as the other; crop it")
    side, (least, most), area = vision.token_side, vision.areas, image.width * image.height
    tokens = [round(length / side) for length in image.size]
    if math.prod(tokens) * side**2 > most:
        shrink = math.sqrt(area / most)
        tokens = [max(1, math.floor(length / shrink / side)) for length in image.size]
    elif math.prod(tokens) * side**2 < least:
        tokens = [math.ceil(length * math.sqrt(least / area) / side) for length in image.size]
    whole = image.resize((tokens[0] * side, tokens[1] * side), vision.resample)
    return [whole], "<|vision_start|>{0}<|vision_end|>"


FAMILIES = {
    "idefics3": Family("<image>", _cut_for_idefics),
    "gemma3": Family("<start_of_image>", _cut_for_gemma),
    "qwen": Family("<|vision_start|><|image_pad|><|vision_end|>", _cut_for_qwen),
}
