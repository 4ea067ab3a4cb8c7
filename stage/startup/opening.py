"""Opens a checkpoint's weights for a model to read, or to check them or their headers early."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch

from stage.api import SetupError
from stage.collectives import SINGLE_RANK, Collectives
from stage.kernels.base import Kernels
from stage.kernels.reference import ReferenceKernels
from stage.layers.adapters import AdaptedLayers
from stage.layers.draft_layer import DraftNames
from stage.layers.weight_loader import WeightLoader
from stage.loading import tensors
from stage.loading.quantized.formats import find_format
from stage.loading.quantized.stored import is_activation_scale
from stage.models import model_class
from stage.models.base import Model
from stage.models.checkpoint import Checkpoint
from stage.models.config import ModelConfig
from stage.models.vision.config import Processor, TowerConfig
from stage.models.vision.tower import TOWER, Tower
from stage.settings import StageSettings

_DEFAULTS = StageSettings()


def open_weights(
    checkpoint: Checkpoint,
    settings: StageSettings,
    stored_dtype: torch.dtype,
    kernels: Kernels,
    collectives: Collectives,
    folder: Path | None = None,
) -> tuple[ModelConfig, WeightLoader, str]:
    """Return what `_loader` does, for the checkpoint's own weights or for those in `folder`."""

    def open_source(rename: tensors.Rename) -> tensors.TensorSource:
        if settings.load_format == "dummy" and not folder:
            return tensors.RandomWeights(stored_dtype)
        paths = _paths(folder or checkpoint.folder)
        return tensors.SafetensorsFiles(paths, rename, is_sliced=collectives.partition.degree > 1)

    return _loader(checkpoint, open_source, kernels, settings, collectives)


def build_model(family: type[Model], config: ModelConfig, loader: WeightLoader) -> Model:
    with loader.kernels.memory.building():
        model = family(config, loader)
        if family.tower_type and config.tower:
            model.tower = family.tower_type(config.tower, loader)
    loader.finish()
    return model


def check_model(
    checkpoint: Checkpoint,
    headers: Mapping[str, tuple[str, tensors.Shape]] | None,
    settings: StageSettings = _DEFAULTS,
    degrees: Iterable[int] = (),
) -> None:
    """Raise what `Stage` would for this config, and for weights that have these headers."""
    model_type = model_class(checkpoint.config["model_type"])
    kernels = ReferenceKernels(torch.float32, torch.device("meta"))

    def open_source(rename: tensors.Rename) -> tensors.TensorSource:
        return tensors.Headers(headers, rename) if headers else tensors.RandomWeights(torch.float32)

    config, loader, _ = _loader(checkpoint, open_source, kernels, settings)
    config.check_kv_dtype(settings.kv_cache_dtype)
    for degree in degrees:
        config.check_degree(degree, loader.input_multiple)
    if headers:
        build_model(model_type, config, loader)


def check_new_weights(
    served: Model, checkpoint: Checkpoint, settings: StageSettings, folder: Path
) -> int:
    """Read all the weights in a folder and return their fingerprint, unless they cannot be served.

    This holds one tensor at a time and changes nothing, so any thread may do it.
    """
    family, new = type(served), replace(checkpoint, folder=folder)
    old_traits, new_traits = (_traits(each) for each in (checkpoint, new))
    for name, value in old_traits.items():
        if new_traits.get(name) != value:
            is_short = isinstance(value, int | float | str)
            both = f" ({new_traits.get(name)} in place of {value})" if is_short else ""
            raise SetupError(f"its config.json is another model's, since its {name} differs{both}")

    def open_source(rename: tensors.Rename) -> tensors.TensorSource:
        return tensors.FiniteFiles(_paths(folder), rename, served.kernels.dtype)

    settings = replace(settings, quantization=None, enable_lora=False)
    config, loader, limit = _loader(checkpoint, open_source, _Discarding(torch.float32), settings)
    if config != served.config:
        raise SetupError(limit or "it has a tower or an MTP layer that the served weights lack")
    build_model(family, config, loader)
    return loader.checksum


class _Discarding(ReferenceKernels):
    """These kernels build layers that hold no matrix."""

    def linear(self, *_: Any, **__: Any) -> Any:
        return None

    def experts(self, weights: Iterable[Any], *_: Any, **__: Any) -> Any:
        deque(weights, maxlen=0)

    float32_linear = head_linear = embedding = linear


def _traits(checkpoint: Checkpoint) -> dict[str, object]:
    """Return all that the config says of a model, but the type in which it is stored."""
    raw = checkpoint.config
    config = model_class(raw["model_type"]).read_config(raw)
    kind = {"model_type": raw["model_type"], "quantisation": find_format(raw, checkpoint.read)}
    return kind | vars(config) | {"stored_dtype": None}


def _paths(folder: Path) -> list[Path]:
    return [folder / name for name in Checkpoint(folder).weight_files]


def _loader(
    checkpoint: Checkpoint,
    open_source: Callable[[tensors.Rename], tensors.TensorSource],
    kernels: Kernels,
    settings: StageSettings,
    collectives: Collectives = SINGLE_RANK,
) -> tuple[ModelConfig, WeightLoader, str]:
    """Return the config, with any draft layer and tower that are to be loaded, and the weights.

    Return also why a model that could see images will not, unless the user wants that.
    """
    family = model_class(checkpoint.config["model_type"])
    config = family.read_config(checkpoint.config)
    stored_as = find_format(checkpoint.config, checkpoint.read)

    def rename(stored: str) -> str | None:
        return None if stored_as and is_activation_scale(stored) else family.weight_name(stored)

    source = open_source(rename)
    if _drafts_with_layer(settings, source, family.draft_names(config)):
        config = config.with_draft_layer()
    limit = ""
    if checkpoint.config.get("vision_config") and not settings.language_model_only:
        try:
            tower = _read_tower(checkpoint, family.tower_type, config, source, settings)
            config = replace(config, tower=tower)
        except SetupError as error:
            if settings.mm_processor_kwargs:
                raise SetupError(f"--mm-processor-kwargs cannot apply, since {error}") from None
            limit = str(error)
    if isinstance(source, tensors.Headers):
        source.allow_unused(f"{TOWER}.head." if config.tower else "vision.", forgets=True)
        for prefix in _draft_prefixes(source, config.num_layers):
            source.allow_unused(prefix, forgets=not config.has_draft_layer)
    adapted = None
    if settings.enable_lora:  # PEFT knows no draft layer, and a tower's rows have no adapter
        drafting = [f"model.layers.{config.num_layers}."] * config.has_draft_layer
        adapted = AdaptedLayers(kernels, ("vision.", "mtp.", *drafting), settings.lora_experts)
    loader = WeightLoader(source, kernels, stored_as, settings.quantization, collectives, adapted)
    return config, loader, limit


def _read_tower(
    checkpoint: Checkpoint,
    kind: type[Tower] | None,
    text: ModelConfig,
    source: tensors.TensorSource,
    settings: StageSettings,
) -> TowerConfig:
    if not kind:
        raise SetupError("this family's images are not supported")
    if not (stored := checkpoint.image_processor):
        raise SetupError("the checkpoint has no preprocessor_config.json; add it to serve images")
    if isinstance(source, tensors.Headers) and not source.has(f"{TOWER}.{kind.names.patches}.bias"):
        raise SetupError("the checkpoint has no weights of its tower")
    processor = Processor(stored, settings.mm_processor_kwargs or {})
    tower = kind.read_config(checkpoint.config, processor, text.hidden_size)
    processor.check_all_read()
    if tower.vision.token >= text.vocab_size:
        raise SetupError(f"the token of images, {tower.vision.token}, is outside the vocabulary")
    if tower.sees_ahead and tower.max_tokens > settings.token_budget:
        raise SetupError(
            f"an image's {tower.max_tokens} tokens must share a batch; "
            "raise --max-num-batched-tokens to serve images"
        )
    return tower


def _drafts_with_layer(
    settings: StageSettings, source: tensors.TensorSource, names: DraftNames | None
) -> bool:
    """Tell whether drafts come from an MTP layer. Random weights have one if it is asked for."""
    if not settings.speculate or settings.proposer not in ("auto", "mtp"):
        return False
    is_stored = bool(names and source.has(f"{names.embedding_norm}.weight"))
    is_made_up = names and isinstance(source, tensors.RandomWeights)
    if settings.proposer == "mtp" and not (is_stored or is_made_up):
        raise SetupError(
            "drafts from an MTP layer were asked for, but this checkpoint has none that can be "
            "run; give only --speculate K, which then drafts in another way"
        )
    return is_stored or settings.proposer == "mtp"


def _draft_prefixes(source: tensors.Headers, first: int) -> list[str]:
    """Return the names of the draft layers. Some follow the model's own, and have an `enorm`."""
    following = (f"model.layers.{index}." for index in count(first))
    return ["mtp.", *takewhile(lambda prefix: source.has(f"{prefix}enorm.weight"), following)]
