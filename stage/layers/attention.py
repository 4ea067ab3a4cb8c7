"""What a layer's attention sees: its window, its scale and its RoPE."""

from collections.abc import Sequence
from dataclasses import dataclass

from stage.cache.kinds import CacheKind, Full, Window
from stage.kernels.base import NO_WINDOW
from stage.layers.rope import Rope
from stage.loading.fields import RawConfig, invalid, listed, size, unsupported

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class LayerAttention:
    rope: Rope
    scale: float
    window: int = NO_WINDOW

    @property
    def cache_kind(self) -> CacheKind:
        return Full() if self.window == NO_WINDOW else Window(self.window)


def read_sliding(raw: RawConfig, default: Sequence[bool], is_free: bool = True) -> list[bool]:
    """Return whether each layer has a window. Unless `is_free`, only the default is accepted."""
    if (kinds := listed(raw, "layer_types")) is None:
        return list(default)
    if len(kinds) != len(default):
        raise invalid("layer_types", kinds, f"a list of {len(default)} items, one for each layer")
    sliding = [kind == SLIDING for kind in kinds]
    if any(kind not in (FULL, SLIDING) for kind in kinds) or not (is_free or sliding == default):
        raise unsupported("layer_types", kinds)
    return sliding


def read_windows(raw: RawConfig, sliding: Sequence[bool]) -> list[int]:
    return [size(raw, "sliding_window") if is_sliding else NO_WINDOW for is_sliding in sliding]
