"""The lines that the tests replay in place of Triton's interpreter, against that interpreter."""

from itertools import product

import pytest
import torch

from stage.kernels.base import LinearKind
from stage.kernels.quantization import FP8
from tests.support.devices import gpu, replay
from tests.support.devices.kernels import AttentionSpan, Paged, both
from tests.support.devices.low_bits import random_weight

pytestmark = [pytest.mark.slow, pytest.mark.skipif(gpu.IS_REAL, reason="nothing is interpreted")]


def attend(kind, kv_dtype):
    paged = Paged(kind, 4, 2, 24, pages=3, kv_dtype=kv_dtype)
    for start, stop in [(0, 20), (20, 40), *((at, at + 1) for at in range(40, 44))]:
        spans = [AttentionSpan(start, stop, 0, range(3))]
        yield paged.attend(spans, paged.random_rows(spans))[0]


def multiply(kind, form):
    tuned, _ = both(kind)
    linear = tuned.linear(random_weight(form, 64, 256), None, LinearKind.SILU_GATED)
    tuned.context.choices[linear.operation(3)] = linear.candidates(3)[-1]
    for _ in range(4):
        yield linear(torch.randn(3, 256).to(tuned.dtype))


@pytest.mark.parametrize("kind", ["triton float32", "triton bfloat16"])
@pytest.mark.parametrize(
    ("work", "form"),
    [*product([attend], [None, FP8]), *product([multiply], ["fp8 by 128", "int4 by 32 reordered"])],
)
def test_a_replayed_line_gives_the_bits_that_triton_gives(work, form, kind, monkeypatch):
    monkeypatch.setattr(replay, "is_on", False)
    expected = list(work(kind, form))
    monkeypatch.setattr(replay, "is_on", True)
    assert all(map(torch.equal, work(kind, form), expected))
