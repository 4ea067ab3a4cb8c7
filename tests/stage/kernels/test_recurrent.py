"""The kernels of recurrent layers against the reference, which goes token by token."""

from dataclasses import replace

import pytest
import torch

from stage.kernels.base import KVPool, LinearKind, Routing
from stage.kernels.states import (
    RecurrentShape,
    RecurrentSpec,
    StateLayout,
    StatePool,
    describe_states,
)
from tests.support.devices.kernels import (
    KINDS,
    PATHS,
    assert_close,
    assert_same_rows,
    both,
    rounding,
)

# Triton is imported only after the support has chosen between compiling and interpreting.
# isort: split
from stage.kernels.gpu.trials.base import HOST, Random
from stage.kernels.gpu.trials.recurrent import random_spec

SLOTS, BLOCKS, LAYERS = 3, 4, 2


class Layers:
    """The same layer and scattered states, which start out as NaN, for two sets of kernels."""

    def __init__(self, kind, shard, shards=1, part_words=100):
        self.kernels, self.layout = both(kind), StateLayout.of(shard, shards, 4 * part_words)
        self.spec = random_spec(Random(HOST, torch.float32), self.layout)
        pages = SLOTS * BLOCKS * self.layout.pages(LAYERS)
        tables = torch.randperm(pages).int().view(SLOTS, BLOCKS, -1)
        words = torch.full((pages, shards * part_words), torch.nan)
        self.pools = [
            StatePool(words.to(each.device, copy=True), tables.to(each.device), self.layout)
            for each in self.kernels
        ]
        self.padding = 2 if kind.startswith("triton") else 0

    def draw(self, rows):
        shape, dtype = self.layout.shape, self.kernels[0].dtype
        widths = (
            shape.channels + shape.value_heads * shape.value_dim,
            shape.value_heads * (1 + shape.is_delta),
        )
        return [torch.randn(rows, width).to(dtype) for width in widths]

    def run(self, spans, inputs):
        outputs, rows = [], len(inputs[0])
        for kernels, states, padding in zip(
            self.kernels, self.pools, (self.padding, 0), strict=True
        ):
            described = torch.from_numpy(describe_states(spans, rows + padding)).to(kernels.device)
            paged = torch.zeros(1, 1, 1, 1, 2, 16, 16, dtype=kernels.dtype)
            pool = KVPool(paged, torch.zeros(1, 1, 1).int(), torch.zeros(1, 1, 2, 8), 1, ())
            attention = kernels.attention(
                replace(pool, states=states), described, rows == len(spans), described
            )
            padded = (
                torch.cat([x, x.new_ones(padding, x.shape[1])]).to(kernels.device) for x in inputs
            )
            spec = RecurrentSpec(
                *(each.to(kernels.device) for each in self.spec[:-1]), self.spec.eps
            )
            outputs.append(attention.recur(*padded, 1, spec)[:rows].cpu())
        return outputs

    def check(self, *spans, inputs=None):
        inputs = inputs or self.draw(sum(stop - start for start, stop, *_ in spans))
        tolerance = max(1e-4, rounding(self.kernels[0]))
        assert_same_rows(*self.run(spans, inputs), tolerance)
        ours, theirs = (each.words.cpu() for each in self.pools)
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize("is_delta", [True, False], ids=["delta", "mamba"])
@pytest.mark.parametrize("kind", KINDS)
def test_chunks_steps_and_rounds_equal_the_reference_in_place_or_not(kind, is_delta):
    layers = Layers(kind, RecurrentShape(1, 2, 12, 8, 4, is_delta), shards=2)
    layers.check((0, 1, 0, (0, 0)), (0, 2, 1, (0, 1)), (0, 70, 2, (3, 3)))
    layers.check((1, 2, 0, (0, 0)), (2, 3, 1, (1, 2)), (70, 71, 2, (3, 3)))
    layers.check((2, 6, 0, (0, 0, 1, 2, 3)), (2, 35, 1, (1, 1)), (71, 73, 2, (3, 3)))
    layers.check((4, 6, 0, (1, 0, 2)), (3, 19, 1, (2, 0)))


@pytest.mark.parametrize(
    "shape", [(2, 2, 128, 128, 4, True), (1, 3, 128, 64, 4, False), (1, 1, 8, 40, 2, True)], ids=str
)
@pytest.mark.parametrize("kind", PATHS)
def test_published_and_odd_heads_equal_the_reference(kind, shape):
    layers = Layers(kind, RecurrentShape(*shape), part_words=5000)
    layers.check((0, 37, 0, (0, 0)))
    layers.check((37, 38, 0, (0, 1)))


@pytest.mark.parametrize("kind", PATHS)
def test_a_chunk_is_right_with_equal_keys_and_with_decays_that_underflow(kind):
    layers = Layers(kind, RecurrentShape(1, 2, 16, 16, 4, True))
    layers.spec = layers.spec._replace(log_decay=torch.tensor([-1e-4, -16.0]))
    projected, rates = layers.draw(64)
    projected[:, 16:32], rates[:, 2:], rates[::7, 1], rates[1::7, 1] = (
        projected[0, 16:32],
        9,
        40,
        -20,
    )
    layers.check((0, 64, 0, (0, 0)), inputs=[projected, rates])


@pytest.mark.parametrize("kind", PATHS)
def test_a_row_of_nan_spoils_neither_another_sequence_nor_the_drafts_before_it(kind):
    layers = Layers(kind, RecurrentShape(1, 1, 16, 16, 4, True))
    projected, rates = layers.draw(9)
    projected[[1, 8]] = torch.nan
    spans = (0, 3, 0, (0, 0)), (0, 3, 1, (0, 0)), (0, 3, 2, (0, 0, 1, 2))
    ours, theirs = layers.run(spans, [projected, rates])
    assert ours[[2, 8]].isnan().all()
    assert_same_rows(ours[3:8], theirs[3:8], 1e-4)


@pytest.mark.parametrize("logits", [1, 70])
@pytest.mark.parametrize("kind", KINDS)
def test_the_sigmoid_gate_equals_the_reference(kind, logits):
    pair = both(kind)
    inputs = [
        (scale * torch.randn(20, width)).to(pair[0].dtype)
        for scale, width in [(1, 70), (40, logits)]
    ]
    assert_close(*(each.sigmoid_gate(*(x.to(each.device) for x in inputs)) for each in pair))


@pytest.mark.parametrize("kind", [*PATHS, "triton bfloat16"])
def test_squared_relu_equals_the_reference_in_a_matmul_and_in_experts(kind):
    pair, kind = both(kind), LinearKind.SQUARED_RELU
    weights = [(torch.randn(37, 24) / 5, torch.randn(24, 37) / 6) for _ in range(3)]
    for rows in (1, 70):
        x, logits = torch.randn(rows, 24).to(pair[0].dtype), torch.randn(rows, 3)
        linears = (each.linear(weights[0][0], None, kind)(x.to(each.device)) for each in pair)
        assert_same_rows(*linears, 2 * rounding(pair[0]))
        built = (each.experts(iter(weights), 3, Routing(2, True), kind) for each in pair)
        mixed = (
            one(x.to(each.device), logits.to(each.device))
            for one, each in zip(built, pair, strict=True)
        )
        assert_same_rows(*mixed, 2 * rounding(pair[0]))
