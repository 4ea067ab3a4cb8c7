"""The sizes of a tower, and how its images are prepared."""

from dataclasses import dataclass, replace
from typing import Any

from stage.api import SetupError, Vision
from stage.loading import fields
from stage.loading.fields import RawConfig

_CHANNELS = 3
_FILTERS = range(6)  # Pillow's


@dataclass(frozen=True)
class Normalisation:
    """A pixel's value becomes (value * scale - mean) / std, for each channel."""

    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class TowerConfig:
    """A tower's rows are *patches*. A square of `merge` by `merge` of them becomes one token."""

    vision: Vision
    normalisation: Normalisation
    hidden: int
    intermediate: int
    layers: int
    heads: int
    eps: float
    patch: int  # its side, in pixels
    merge: int
    grid: int  # the side of the table of learned positions, which is stretched over a frame
    outputs: int  # the language model's hidden size
    max_tokens: int  # of one frame
    repeats: int = 1  # of each pixel, in a tower that also takes video
    rope_theta: float = 0  # if patches are rotated by their row and their column
    deepstack: tuple[int, ...] = ()  # layers whose outputs join the language model's first layers
    sees_ahead: bool = False  # in the language model, a frame's tokens attend to all of the frame
    rope_sections: tuple[int, ...] = ()  # its pairs that turn by time, row and column, if any do

    def __post_init__(self) -> None:
        if self.hidden % (self.heads * (4 if self.rope_theta else 2)):
            raise fields.unsupported("the tower's hidden_size", self.hidden)

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def token_patches(self) -> int:
        return self.merge**2

    @property
    def layer_parameters(self) -> int:
        return self.layers * self.hidden * (4 * self.hidden + 2 * self.intermediate)

    @property
    def parameters(self) -> int:
        """Count them roughly, with the largest of the families' mergers."""
        width = self.hidden * (4 if self.rope_theta else 1)
        merger = width * (width + self.outputs * self.token_patches)
        return self.layer_parameters + merger * (1 + len(self.deepstack))

    def priced(self, row_multiplications: int) -> Vision:
        """Return `vision` with its costs, beside a language model whose rows take this much."""
        pairs = 2 * self.layers * self.hidden * self.token_patches**2
        each = self.layer_parameters * self.token_patches
        return replace(self.vision, costs=(each / row_multiplications, pairs / row_multiplications))


class Processor:
    """This class reads the settings of an image processor, and notes which it has read."""

    def __init__(self, stored: RawConfig, overrides: RawConfig) -> None:
        self._given = {
            key: value for key, value in {**stored, **overrides}.items() if value is not None
        }
        self._unread = {*overrides} - {"fps", "num_frames", "do_sample_frames"}  # those of video

    def check_all_read(self) -> None:
        for key in sorted(self._unread):
            raise SetupError(f"the image processor's {key} is not supported; leave it out")

    def flag(self, name: str, default: bool = True) -> bool:
        return bool(self._read(name, default, type(self._given.get(name, default)) is bool))

    def require(self, name: str, supported: object) -> None:
        if self._read(name, supported, is_valid=True) != supported:
            raise SetupError(f"the image processor's {name} is supported only as {supported}")

    def size(self, name: str, default: int) -> int:
        """Read a positive number. A dot in its name leads into an object."""
        outer, dot, inner = name.partition(".")
        value = self._read(outer, {} if dot else default, is_valid=True)
        if dot:
            value = value.get(inner) or default if isinstance(value, dict) else None
        if type(value) is not int or value < 1:
            raise SetupError(f"the image processor's {name} should be a positive whole number")
        return value

    def resample(self, default: int) -> int:
        return int(self._read("resample", default, self._given.get("resample", 0) in _FILTERS))

    def normalisation(self, mean: tuple[float, ...], std: tuple[float, ...]) -> Normalisation:
        def numbers(name: str, default: tuple[float, ...], least: float) -> tuple[float, ...]:
            given = self._given.get(name, list(default))
            values = given if isinstance(given, list) else [given] * len(default)
            are_numbers = all(type(each) in (int, float) and each > least for each in values)
            self._read(name, None, are_numbers and len(values) == len(default))
            return tuple(values)

        (scale,) = numbers("rescale_factor", (1 / 255,), 0) if self.flag("do_rescale") else (1,)
        if not self.flag("do_normalize"):
            return Normalisation(scale, (0,) * _CHANNELS, (1,) * _CHANNELS)
        return Normalisation(scale, numbers("image_mean", mean, -1), numbers("image_std", std, 0))

    def _read(self, name: str, default: Any, is_valid: bool) -> Any:
        self._unread.discard(name)
        if not is_valid:
            raise SetupError(f"the image processor's {name} cannot be {self._given[name]!r:.80}")
        return self._given.get(name, default)
