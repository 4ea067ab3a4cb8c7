"""Applying `--hf-overrides` to a config.json."""

from typing import Any

from stage.loading.fields import RawConfig, section

_ROPE_SECTIONS = "rope_parameters", "rope_scaling"
_ROPE_BASICS = "rope_theta", "partial_rotary_factor"
_THETAS = {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"}


def with_overrides(config: RawConfig, overrides: RawConfig) -> dict[str, Any]:
    """Replace keys. They reach the text model too, if the config holds one inside it."""
    if not overrides:
        return dict(config)
    merged = _with_basics_outside(config, overrides) | dict(overrides)
    if "type" in (scaling := section(overrides, "rope_scaling")):  # which may join a stored type
        merged["rope_scaling"] = {"rope_type": scaling["type"], **scaling}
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
        for kind, key in _THETAS.items():
            if key in overrides and kind in rope:
                moved[name] = moved[name] | {
                    kind: {**section(rope, kind), "rope_theta": overrides[key]}
                }
    return moved
