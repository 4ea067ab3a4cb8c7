"""Opens a checkpoint's weights for a model to read, or only their headers, to check it early."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch

from stage.collectives import SINGLE_RANK, Collectives
from stage.kernels.base import Kernels
from stage.kernels.reference import ReferenceKernels
from stage.layers.weight_loader import WeightLoader
from stage.loading import tensors
from stage.loading.quantized.formats import find_format
from stage.loading.quantized.stored import is_activation_scale
from stage.models import model_class
from stage.models.checkpoint import Checkpoint
from stage.settings import StageSettings

_DEFAULTS = StageSettings()


def open_weights(
    checkpoint: Checkpoint,
    settings: StageSettings,
    stored_dtype: torch.dtype,
    kernels: Kernels,
    collectives: Collectives,
) -> WeightLoader:
    def open_source(rename: tensors.Rename) -> tensors.TensorSource:
        if settings.load_format == "dummy":
            return tensors.RandomWeights(stored_dtype)
        paths = [checkpoint.folder / name for name in checkpoint.weight_files]
        return tensors.SafetensorsFiles(paths, rename, is_sliced=collectives.partition.degree > 1)

    return _loader(checkpoint, open_source, kernels, settings.quantization, collectives)


def check_model(
    checkpoint: Checkpoint,
    headers: Mapping[str, tuple[str, tensors.Shape]] | None,
    settings: StageSettings = _DEFAULTS,
    degrees: Iterable[int] = (),
) -> None:
    """Raise what `Stage` would for this config, and for weights that have these headers."""
    model_type = model_class(checkpoint.config["model_type"])
    config = model_type.read_config(checkpoint.config)
    config.check_kv_dtype(settings.kv_cache_dtype)
    kernels = ReferenceKernels(torch.float32, torch.device("meta"))
    open_source = partial(tensors.Headers, headers or {})
    loader = _loader(checkpoint, open_source, kernels, settings.quantization)
    for degree in degrees:
        config.check_degree(degree, loader.input_multiple)
    if headers:
        model_type(config, loader)
        loader.finish()


def _loader(
    checkpoint: Checkpoint,
    open_source: Callable[[tensors.Rename], tensors.TensorSource],
    kernels: Kernels,
    quantization: str | None,
    collectives: Collectives = SINGLE_RANK,
) -> WeightLoader:
    stored_as = find_format(checkpoint.config, checkpoint.read)
    family = model_class(checkpoint.config["model_type"])

    def rename(stored: str) -> str | None:
        return None if stored_as and is_activation_scale(stored) else family.weight_name(stored)

    source, index = open_source(rename), family.read_config(checkpoint.config).num_layers
    # Layers for drafts follow the model's own, and are known by their norm of the embedding.
    while isinstance(source, tensors.Headers) and source.has(f"model.layers.{index}.enorm.weight"):
        source.skip(f"model.layers.{index}.")
        index += 1
    return WeightLoader(source, kernels, stored_as, quantization, collectives)
