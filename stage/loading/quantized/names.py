"""How a config names layers. A module's name in memory may differ from its name on disk."""

import re
from functools import reduce

from stage.loading.fields import RawConfig, invalid, listed

_WRAPPED = re.compile(r"^(language_model\.(model\.)?|model\.(language_model\.)?)")
_WRAPPERS = "model.", "language_model.model.", "model.language_model.", "language_model.", ""
# Mixtral's experts and those of its heirs have the first names on disk, and the others in memory.
_EXPERT_NAMES = (
    (".block_sparse_moe.", ".w1", ".w2", ".w3"),
    (".mlp.", ".gate_proj", ".down_proj", ".up_proj"),
)
_UNQUANTISED_FIELDS = "modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore"


def spellings(layer: str) -> list[str]:
    """Return a layer's name, and then the other names that a config may have for it."""
    own = _WRAPPED.sub("", layer)
    renamings = (zip(*each, strict=True) for each in (_EXPERT_NAMES, _EXPERT_NAMES[::-1]))
    inner = own, *(reduce(lambda name, pair: name.replace(*pair), x, own) for x in renamings)
    return list(dict.fromkeys([layer, *(start + name for name in inner for start in _WRAPPERS)]))


def read_unquantised(raw: RawConfig) -> list[re.Pattern[str]]:
    """Return patterns for the layers that a config leaves plain.

    An entry is an expression after `re:`, or else whole parts of a name, in which `*` is any text.
    """
    entries = {name: field for field in _UNQUANTISED_FIELDS for name in read_names(raw, field)}
    expressions = [read_pattern(f, n[3:]) for n, f in entries.items() if n.startswith("re:")]
    names = "|".join(re.escape(name).replace(r"\*", ".*") for name in entries)
    return [*expressions, re.compile(rf"(.*\.)?({names})(\.|$)")]


def read_names(raw: RawConfig, field: str) -> list[str]:
    if not all(isinstance(name, str) for name in listed(raw, field) or ()):
        raise invalid(field, raw[field], "a list of names")
    return raw.get(field) or []


def read_pattern(name: str, expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except (re.error, OverflowError) as error:
        raise invalid(name, expression, f"a valid regular expression ({error})") from None
