"""How each operation of a model is tried on a card: on what it is checked, and on what timed."""

from collections.abc import Iterator

import torch

from stage.kernels.base import ModelShape
from stage.kernels.gpu import TritonKernels
from stage.kernels.gpu.linear import FP8_INPUTS
from stage.kernels.gpu.trials import adapters, attention, latent, matmuls, recurrent, rowwise
from stage.kernels.gpu.trials.base import Trial
from stage.kernels.reference import ReferenceKernels

__all__ = ["Trial", "for_model", "reference_for"]


def for_model(kernels: TritonKernels, shape: ModelShape) -> Iterator[Trial]:
    """Yield a trial of every operation, first those on which a decode step spends the most."""
    if shape.latent:
        yield from latent.trials(kernels, shape, shape.latent)
    else:
        yield attention.attention_trial(kernels, shape, is_decode=True)
    if shape.states:
        yield recurrent.trial(kernels, shape, shape.states)
    yield from matmuls.linear_trials(kernels)
    yield from matmuls.experts_trials(kernels)
    yield from rowwise.norm_trials(kernels)
    if not shape.latent:
        yield attention.attention_trial(kernels, shape, is_decode=False)
        yield attention.copy_trial(kernels, shape)
    if shape.tower:
        yield attention.attention_trial(kernels, shape.tower, is_decode=False)
    if shape.adapter_rank:
        yield adapters.trial(shape.adapter_rank, kernels.dtype)
    yield rowwise.sampling_trial(kernels, shape.vocab)
    yield from matmuls.lookup_trials(kernels)


def reference_for(candidate: object, dtype: torch.dtype) -> ReferenceKernels:
    """Return the kernels whose results a candidate must give."""
    return ReferenceKernels(dtype, has_fp8_inputs=candidate == FP8_INPUTS)
