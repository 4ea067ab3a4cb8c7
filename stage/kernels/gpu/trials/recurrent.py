"""The trial of recurrent layers, with inputs that the host draws."""

from dataclasses import replace

import torch

from stage.kernels.base import Kernels, KVPool, ModelShape
from stage.kernels.gpu import TritonKernels, recurrent
from stage.kernels.gpu.trials.base import EPS, HOST, Check, Random, Trial, Work
from stage.kernels.gpu.trials.pools import copy_pool, random_pool
from stage.kernels.states import RecurrentSpec, StateLayout, StatePool, describe_states

# Each is (start, stop, slot, blocks): a first chunk, a later one, a round of drafts and a step.
_SPANS = [(0, 21, 0, (0, 1)), (16, 18, 1, (0, 1)), (5, 7, 2, (0, 1, 2)), (9, 10, 3, (0, 1))]
_BLOCKS, _LAYERS = 3, 2


def trial(kernels: TritonKernels, shape: ModelShape, layout: StateLayout) -> Trial:
    def make_check() -> Check:
        random = Random(HOST, kernels.dtype)
        return _check(random, random_pool(random, shape, 1, 1), layout)

    return Trial(
        recurrent.operation(layout.shape), ["Triton"], make_check, variant=f", as {layout}"
    )


def random_spec(random: Random, layout: StateLayout) -> RecurrentSpec:
    """Return weights under which some heads forget within a few tokens, and others hardly do."""

    def draw(*sizes: int) -> torch.Tensor:
        return random(*sizes, dtype=torch.float32)

    shape, heads = layout.shape, layout.shape.value_heads
    convolution = draw(shape.taps, shape.channels) / 2, draw(shape.channels) / 2
    rates = -(2 * draw(heads) - 2).exp(), draw(heads)
    return RecurrentSpec(*convolution, *rates, draw(heads), draw(heads * shape.value_dim), EPS)


def _check(random: Random, pool: KVPool, layout: StateLayout) -> Check:
    shape, spec = layout.shape, random_spec(random, layout)
    rows, count = sum(stop - start for start, stop, *_ in _SPANS), layout.pages(_LAYERS)
    projected = random(rows, shape.channels + shape.value_heads * shape.value_dim)
    rates = random(rows, shape.value_heads * (1 + shape.is_delta))
    pages = len(_SPANS) * _BLOCKS * count
    words = random(pages, layout.shards * layout.part_words, dtype=torch.float32)
    tables = torch.randperm(pages, dtype=torch.int32).view(len(_SPANS), _BLOCKS, count)
    state_rows = torch.from_numpy(describe_states(_SPANS, rows))

    def check(kernels: Kernels) -> Work:
        device = kernels.device
        own = StatePool(words.to(device, copy=True), tables.to(device), layout)
        described, *inputs = (each.to(device) for each in (state_rows, projected, rates))
        weights = RecurrentSpec._make([*(each.to(device) for each in spec[:-1]), EPS])
        with_states = replace(copy_pool(device, pool), states=own)
        attention = kernels.attention(with_states, described, False, described)

        def work() -> list[torch.Tensor]:
            """Try the sigmoid gate too, which the same families have."""
            out, logits = attention.recur(inputs[0], inputs[1], _LAYERS - 1, weights), inputs[1]
            return [out, own.words, kernels.sigmoid_gate(logits, logits)]

        return work

    return check
