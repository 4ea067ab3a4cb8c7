"""Finds an adapter's files as PEFT writes them, and reads its config. This needs no torch."""

import hashlib
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct

from stage.api import SetupError
from stage.loading.folders import find_folder

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_Rank = Annotated[int, Meta(ge=1)]
_Alpha = Annotated[float, Meta(ge=-1e9, le=1e9)]
_NOT_APPLIED = re.compile(
    r"use_(?!rslora).*|(?!runtime|eva|megatron).*_config|modules_to_save|lora_bias|fan_in_fan_out"
    r"|trainable_token_indices|alora_invocation_tokens|layer_replication"
)
# Any other way to begin an adapter also changes the base's weights.
_PLAIN_STARTS = None, True, False, "gaussian", "eva", "orthogonal", "nora"


class AdapterConfig(Struct):
    """These are the keys of adapter_config.json that are applied, with PEFT's defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, _Alpha] = {}
    target_modules: list[str] | str = []
    target_parameters: list[str] = []
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []

    @classmethod
    def read(cls, content: bytes) -> Self:
        try:
            raw = json.loads(content)
            given = {key: value for key, value in dict(raw).items() if value is not None}
            config = msgspec.convert(given, cls)
            for pattern in (*config.rank_pattern, *config.alpha_pattern):
                re.compile(pattern)
        except (ValueError, TypeError, re.error) as error:
            raise SetupError(f"its {ADAPTER_CONFIG} cannot be read ({error})") from None
        _check_applied(given)
        return config

    @property
    def highest_rank(self) -> int:
        return max([self.r, *self.rank_pattern.values()])

    @property
    def has_all_layers(self) -> bool:
        """Whether a projection that it has in one layer must be there in all."""
        modules = self.target_modules
        is_plain = isinstance(modules, list) and not re.search(
            r"\.\d+\.|^\d+\.", " .".join(modules)
        )
        return is_plain and self.layers_to_transform == [] and not self.exclude_modules

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        def find(patterns: dict[str, Any], default: float) -> Any:
            matching = (each for each in patterns if re.fullmatch(rf"(.*\.)?({each})", module))
            return patterns.get(next(matching, module), default)

        rank, alpha = find(self.rank_pattern, self.r), find(self.alpha_pattern, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Tell whether PEFT would give this module a delta."""
        if _matches(self.exclude_modules, module) or not self.target_modules:
            return False
        if isinstance(self.target_modules, str):
            return self.target_modules == "all-linear" or _matches(self.target_modules, module)
        layers, number = self.layers_to_transform, re.search(r"\.(\d+)\.", module)
        layers = [layers] if isinstance(layers, int) else layers
        is_in_layers = not layers or bool(number and int(number[1]) in layers)
        is_named = module in self.target_modules
        return is_named or (is_in_layers and _matches(self.target_modules, module))

    def targets_parameter(self, name: str) -> bool:
        return _matches(self.target_parameters, name)


def _matches(names: list[str] | str, module: str) -> bool:
    if isinstance(names, list):
        return any(f".{module}".endswith(f".{name}") for name in names)
    try:
        return bool(re.fullmatch(names, module))
    except re.error as error:
        raise SetupError(f"a pattern in its {ADAPTER_CONFIG} cannot be read ({error})") from None


def _check_applied(given: dict[str, Any]) -> None:
    plain = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_STARTS}
    for key, value in given.items():
        if value not in plain[key] if key in plain else value and _NOT_APPLIED.fullmatch(key):
            raise SetupError(
                f"{key:.60} in its {ADAPTER_CONFIG} is {json.dumps(value):.80}, which is not "
                "supported; merge it into its base with PEFT's merge_and_unload, and serve that"
            )


@dataclass(frozen=True)
class AdapterFiles:
    """An adapter travels as its files' content, so it outlives them and needs no shared disk."""

    id: int  # a hash of that content, which is never 0
    config: bytes
    weights: bytes

    @classmethod
    def find(cls, path: str, revision: str | None = None) -> Self:
        """Read an adapter from a folder or from the hub, and check its config."""
        folder = find_folder(path, revision, [ADAPTER_CONFIG, ADAPTER_WEIGHTS])[0]
        config, weights = (_read(folder, name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS))
        AdapterConfig.read(config)
        (digest := hashlib.sha256(config)).update(weights)
        return cls(int.from_bytes(digest.digest()[:8]) >> 1 | 1, config, weights)


def _read(folder: Path, name: str) -> bytes:
    try:
        if (path := folder / name).is_file():
            return path.read_bytes()
    except OSError as error:
        raise SetupError(f"its {name} cannot be read ({error.strerror})") from None
    if name == ADAPTER_WEIGHTS and (folder / "adapter_model.bin").exists():
        raise SetupError("it has only adapter_model.bin; save it with safe_serialization=True")
    problem = f"it has no {name}" if folder.is_dir() else f"{folder} is not a folder"
    raise SetupError(f"{problem}; give what PEFT's save_pretrained wrote, or its hub id")
