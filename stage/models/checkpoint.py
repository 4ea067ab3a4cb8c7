"""Finding a model's files, in a folder or on the hub. No code from a checkpoint is ever run."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stage.api import SetupError
from stage.loading.adapter_files import ADAPTER_CONFIG
from stage.loading.fields import QUANTIZATION_FILES, RawConfig, section
from stage.loading.folders import find_folder
from stage.loading.overrides import with_overrides
from stage.models import FAMILIES

if TYPE_CHECKING:
    from stage.loading.hub import Headers

_SMALL_FILES = (
    *("config.json", "generation_config.json", "model.safetensors.index.json", "tokenizer.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *(
        "chat_template.jinja",
        "preprocessor_config.json",
        "processor_config.json",
        ADAPTER_CONFIG,
        *QUANTIZATION_FILES,
    ),
)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    overrides: RawConfig = field(default_factory=dict)  # of config.json

    def read(self, name: str) -> dict[str, Any]:
        """Return the content of a JSON file of the checkpoint, or {} if there is no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot read {path} ({error}); restore that file") from None
        if not isinstance(content, dict):
            raise SetupError(f"{path} does not hold a JSON object; restore that file")
        return content

    @property
    def config(self) -> dict[str, Any]:
        return with_overrides(self.read("config.json"), self.overrides)

    @property
    def image_processor(self) -> RawConfig:
        """The settings of its image processor, from where transformers 5 or 4 has put them."""
        nested = section(self.read("processor_config.json"), "image_processor")
        return nested or self.read("preprocessor_config.json")

    @property
    def weight_files(self) -> list[str]:
        if (self.folder / "model.safetensors").is_file():  # an index beside it is left over
            return ["model.safetensors"]
        index = self.folder / "model.safetensors.index.json"
        shards = self.read(index.name).get("weight_map", {})
        if not isinstance(shards, dict):
            raise SetupError(f"weight_map in {index} is no mapping; restore that file")
        names = sorted(set(map(str, shards.values()))) or ["model.safetensors"]
        for name in names:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise SetupError(f"{index} names {name}, outside its folder; restore that file")
        return names

    @property
    def eos_token_ids(self) -> frozenset[int]:
        ids: set[int] = set()
        config, generation = self.config, "generation_config.json"
        sources = [("config.json", config), ("config.json", section(config, "text_config"))]
        for name, content in [*sources, (generation, self.read(generation))]:
            eos = content.get("eos_token_id")
            listed = [] if eos is None else eos if isinstance(eos, list) else [eos]
            if not all(type(token) is int and 0 <= token < 2**31 for token in listed):
                raise SetupError(
                    f"eos_token_id in {name} is {eos!r}; set it to an id or a list of ids"
                )
            ids.update(listed)
        return frozenset(ids)

    def check_family(self, model: str) -> None:
        if not isinstance(family := self.config.get("model_type"), str) or family not in FAMILIES:
            raise SetupError(
                f"the architecture {family!r} of {model} is not supported; "
                f"choose a model whose model_type is one of: {', '.join(FAMILIES)}"
            )

    def check_no_adapter(self, model: str) -> None:
        """Refuse a folder with an adapter, which would not be applied to its own weights."""
        if (self.folder / ADAPTER_CONFIG).exists():
            raise SetupError(
                f"the model {model} has an adapter ({ADAPTER_CONFIG}), which cannot be part of a "
                "base model; keep the two in separate folders, and load it as an adapter"
            )

    def missing_weight_files(self) -> list[str]:
        return [name for name in self.weight_files if not (self.folder / name).is_file()]


def find_lone_adapter(model: str, revision: str | None) -> Path | None:
    """Return the folder of `model` if that has an adapter and no model of its own."""
    folder = find_folder(model, revision, _SMALL_FILES)[0]
    is_lone = (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists()
    return folder if is_lone else None


def find_checkpoint(
    model: str,
    revision: str | None,
    *,
    weights: bool,
    overrides: RawConfig | None = None,
    preflight: "Callable[[Checkpoint, Headers | None], None] | None" = None,
) -> Checkpoint:
    """Find `model`, download what is missing, and check that it can be served.

    `preflight` may refuse it before its weights are downloaded: first from its config alone, and
    then with the headers of those weights.
    """
    folder, hub = find_folder(model, revision, _SMALL_FILES)
    checkpoint = Checkpoint(folder, overrides or {})
    checkpoint.check_no_adapter(model)
    if not (checkpoint.folder / "config.json").is_file():
        problem = "has no config.json" if checkpoint.folder.is_dir() else "is not a folder"
        raise SetupError(f"the model {model} {problem}; give a checkpoint's folder or its hub id")
    checkpoint.check_family(model)
    if weights and hub and checkpoint.missing_weight_files():
        commit, names = checkpoint.folder.name, checkpoint.weight_files
        if preflight:
            preflight(checkpoint, None)
            if headers := hub.read_headers(commit, names):
                preflight(checkpoint, headers)
        hub.fetch(commit, names)
    if weights and (missing := checkpoint.missing_weight_files()):
        raise SetupError(
            f"the model {model} has no {missing[0]}; "
            "add its safetensors weights, or pass --load-format dummy for random ones"
        )
    return checkpoint
