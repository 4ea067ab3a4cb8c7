"""Applying `--hf-overrides` to a config.json."""

from typing import Any

from stage.loading.fields import RawConfig, section

_ROPE_SECTIONS = "rope_parameters", "rope_scaling"
_ROPE_BASICS = "rope_theta", "partial_rotary_factor"


def with_overrides(config: RawConfig, overrides: RawConfig) -> dict[str, Any]:
    """Replace keys. They reach the text model too, if the config holds one inside it."""
    if not overrides:
        return dict(config)
    merged = _with_basics_outside(config, overrides) | dict(overrides)
    if text := section(config, "text_config"):
        outer = {key: value for key, value in overrides.items() if key != "text_config"}
        merged["text_config"] = with_overrides(text, {**outer, **section(overrides, "text_config")})
    return merged


def _with_basics_outside(config: RawConfig, overrides: RawConfig) -> dict[str, Any]:
    """Lay RoPE out as transformers 4 does, so that a new scaling keeps the model's theta."""
    moved, is_replaced = dict(config), any(name in overrides for name in _ROPE_SECTIONS)
    for name in _ROPE_SECTIONS:
        rope = section(config, name)
        moved |= {key: rope[key] for key in _ROPE_BASICS if key in rope}
        rest = {key: value for key, value in rope.items() if key not in _ROPE_BASICS}
        if name in config and "full_attention" not in rope:  # or it has a part for each layer type
            moved[name] = None if is_replaced else rest
    return moved
