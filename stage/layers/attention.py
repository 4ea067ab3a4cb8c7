"""What a layer's attention sees: its window, its scale and its RoPE."""

from collections.abc import Sequence
from dataclasses import dataclass

from stage.cache.kinds import CacheKind, Full, Window
from stage.kernels.base import NO_WINDOW
from stage.layers.rope import Rope
from stage.loading.fields import RawConfig, for_each_layer, size, unsupported

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class LayerAttention:
    rope: Rope
    scale: float
    window: int = NO_WINDOW
    query_rope: Rope | None = None  # if it is not that of the keys

    @property
    def cache_kind(self) -> CacheKind:
        return Full() if self.window == NO_WINDOW else Window(self.window)


def read_windows(raw: RawConfig, sliding: Sequence[bool], is_free: bool) -> list[int]:
    """Return each layer's window. Unless `is_free`, `layer_types` must agree with `sliding`."""
    default = [SLIDING if is_sliding else FULL for is_sliding in sliding]
    kinds = for_each_layer(raw, "layer_types", default, (FULL, SLIDING))
    if not (is_free or kinds == default):
        raise unsupported("layer_types", kinds)
    return [size(raw, "sliding_window") if kind == SLIDING else NO_WINDOW for kind in kinds]
