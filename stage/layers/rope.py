"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stage.loading.fields import RawConfig, invalid, listed, number, section, unsupported


@dataclass(frozen=True)
class Rope:
    """Pair i turns by `theta ** (-i / pairs) / slowdowns[i]` for each position.

    With no slowdowns, nothing is rotated.
    """

    theta: float
    slowdowns: tuple[float, ...]  # one for each pair that is rotated
    amplitude: float = 1  # of the cosines and sines
    context: int = 0  # the length that the scaling is made for, if it says
    # LongRoPE has other slowdowns for a sequence of up to `short_context` tokens.
    short_slowdowns: tuple[float, ...] = ()
    short_context: int = 0
    # The amplitude grows by this share of ln(1 + the whole periods before a position).
    growth: float = 0
    growth_period: int = 1

    def table(self, positions: int, head_dim: int, is_short: bool = False) -> Tensor:
        """Return [positions, cosine or sine, head_dim / 2]. The other pairs do not turn."""
        slowdowns = torch.tensor((is_short and self.short_slowdowns) or self.slowdowns)
        pairs = len(slowdowns)
        frequencies = 1 / self.theta ** (torch.arange(pairs) / max(1, pairs)) / slowdowns
        angles = torch.outer(torch.arange(positions), frequencies)
        table = torch.tensor([[1.0], [0.0]]).repeat(positions, 1, head_dim // 2)
        table[:, :, :pairs] = torch.stack([angles.cos(), angles.sin()], dim=1) * self.amplitude
        if self.growth:
            periods = torch.arange(positions)[:, None, None] // self.growth_period
            table *= 1 + self.growth * periods.log1p()
        return table

    def element_order(self, head_dim: int, is_interleaved: bool = False) -> Tensor:
        """Return the order of a head's elements in which kernels find each pair half a head apart.

        Reordering q and k alike changes no dot product. Interleaved pairs are stored side by side.
        """
        pairs, elements = len(self.slowdowns), torch.arange(head_dim)
        rotated, still = elements[: 2 * pairs], elements[2 * pairs :]
        rotated = rotated.view(pairs, 2).T if is_interleaved else rotated.view(2, pairs)
        return torch.cat([rotated, still.view(2, -1)], dim=1).flatten()


NO_ROPE = Rope(1, ())


def rope_fields(raw: RawConfig) -> RawConfig:
    """Gather RoPE's fields, from wherever transformers 4 or 5 has written them."""
    own = section(raw, "rope_scaling") or section(raw, "rope_parameters")
    outer = {name: raw.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    original = "original_max_position_embeddings"  # here, unlike for those, the outer one wins
    return {**outer, **own, **({original: raw[original]} if raw.get(original) else {})}


def read_rope(fields: RawConfig, head_dim: int, context: int, may_be_partial: bool = False) -> Rope:
    """Read the gathered fields. `context` is the config's `max_position_embeddings`."""
    kind = fields.get("rope_type") or fields.get("type") or "default"
    if not isinstance(kind, str) or kind not in _SCALINGS:
        raise unsupported("RoPE type", kind, f"use one of {', '.join(_SCALINGS)}")
    for name, value in fields.items():
        if isinstance(value, dict) or name == "llama_4_scaling_beta":
            raise unsupported(f"RoPE's {name}", value)
    share = number(fields, "partial_rotary_factor", 1)
    width = int(head_dim * share)
    if width % 2 or share > 1 or (share < 1 and not may_be_partial):
        raise unsupported("partial_rotary_factor", share)
    plain = Rope(number(fields, "rope_theta", 10000), (1.0,) * (width // 2))
    return _SCALINGS[kind](plain, fields, context)


def _linear(plain: Rope, fields: RawConfig, context: int) -> Rope:
    factor = number(fields, "factor")
    return replace(plain, slowdowns=(factor,) * len(plain.slowdowns), context=int(context * factor))


def _llama3(plain: Rope, fields: RawConfig, context: int) -> Rope:
    """Slow the pairs that turn only a few times in the original context, and keep the fast ones."""
    factor, low, high = (number(fields, f"{n}factor") for n in ("", "low_freq_", "high_freq_"))
    if high <= low:
        raise invalid("high_freq_factor", high, "more than low_freq_factor")
    pairs, original = len(plain.slowdowns), _original(fields, context)
    turns = (original / math.tau / plain.theta ** (pair / pairs) for pair in range(pairs))
    return replace(plain, slowdowns=tuple(_blend(factor, (high - n) / (high - low)) for n in turns))


def _yarn(plain: Rope, fields: RawConfig, context: int) -> Rope:
    """Do as `_llama3` does, but with a ramp over the pairs' indices, and sharpen the attention."""
    pairs, original = len(plain.slowdowns), _original(fields, context)
    factor = number(fields, "factor", context / original)
    if plain.theta == 1:
        raise invalid("rope_theta", plain.theta, "more than 1")

    def pair_that_turns(name: str, default: float) -> float:
        turns = number(fields, name) if fields.get(name) else default
        return pairs * math.log(original / (turns * math.tau), plain.theta)

    def growth(name: str | None = None) -> float:
        return yarn_sharpness(factor, number(fields, name) if name else 1)

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if fields.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    ramp = ((pair - first) / (last - first or 0.001) for pair in range(pairs))
    has_ratio = fields.get("mscale") and fields.get("mscale_all_dim")
    amplitude = growth("mscale") / growth("mscale_all_dim") if has_ratio else growth()
    slowdowns = tuple(_blend(factor, share) for share in ramp)
    amplitude = number(fields, "attention_factor", amplitude)
    return Rope(plain.theta, slowdowns, amplitude, context=int(original * factor))


def yarn_sharpness(factor: float, strength: float) -> float:
    """Return the factor for q and for k that makes up for a context which is so much longer."""
    return 1 + 0.1 * strength * math.log(max(1, factor))


def _longrope(plain: Rope, fields: RawConfig, context: int) -> Rope:
    def slowdowns(name: str) -> tuple[float, ...]:
        if len(values := listed(fields, name) or ()) != len(plain.slowdowns):
            raise invalid(name, values, f"a list of {len(plain.slowdowns)} numbers")
        return tuple(number({name: value}, name) for value in values)

    original = _original(fields, context)
    growth = math.log(max(1, number(fields, "factor", context / original)), max(2, original))
    amplitude = number(fields, "attention_factor", math.sqrt(1 + growth))
    long, short = slowdowns("long_factor"), slowdowns("short_factor")
    return Rope(plain.theta, long, amplitude, short_slowdowns=short, short_context=int(original))


def _original(fields: RawConfig, context: int) -> float:
    return number(fields, "original_max_position_embeddings", context)


def _blend(factor: float, share: float) -> float:
    """Return the slowdown of a frequency of which this share is divided by `factor`."""
    share = min(max(share, 0), 1)
    return 1 / (1 - share + share / factor)


_SCALINGS: dict[str, Callable[[Rope, RawConfig, int], Rope]] = {
    "default": lambda plain, *_: plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
