"""What towers and their tokens need of the kernels, against the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from stage.kernels.base import NO_WINDOW, Branch, LinearKind
from tests.support.devices.kernels import (
    KINDS,
    PATHS,
    Paged,
    assert_close,
    assert_same_rows,
    both,
    rounding,
)


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_norm_equals_the_reference_far_from_zero_and_after_a_branch(kind):
    pair, (weight, bias), outputs = both(kind), torch.randn(2, 70), []
    start, branch = 9 + torch.randn(11, 70), torch.randn(11, 70).to(pair[0].dtype)
    for kernels in pair:
        x, norm = start.to(kernels.device, copy=True), kernels.norm(weight, 1e-6, bias)
        outputs.append(torch.cat([norm(x), norm(x, Branch(branch.to(kernels.device)))]))
    assert_same_rows(*outputs, rounding(pair[0]))


@pytest.mark.parametrize("kind", [*PATHS, "triton bfloat16", "numba bfloat16"])
def test_gelu_in_a_matmul_equals_the_reference(kind):
    pair, weight, bias = both(kind), torch.randn(37, 24) / 2, torch.randn(37)
    for rows in (1, 70):
        x = torch.randn(rows, 24).to(pair[0].dtype)
        outputs = (k.linear(weight, bias, LinearKind.GELU)(x.to(k.device)) for k in pair)
        assert_same_rows(*outputs, 2 * rounding(pair[0]))


@pytest.mark.parametrize("window", [NO_WINDOW, 21])
@pytest.mark.parametrize("kind", [*PATHS, "triton bfloat16", "numba bfloat16"])
def test_rows_see_as_far_as_their_reach_and_turn_by_their_rows_angles(kind, window):
    """All is stored first, and then attends: spans that end before, at and after their reach."""
    paged, outputs = Paged(kind, 2, 1, 24, pages=10, window=window), []
    qkv = torch.randn(150, paged.width).to(paged.kernels[0].dtype)
    spans = [[0, 5, 0, 0, 150], [5, 40, 0, 0, 131], [40, 90, 0, 0, 90], [90, 150, 0, 0, 97]]
    for kernels, pool in zip(paged.kernels, paged.pools, strict=True):
        pool = replace(pool, has_reach=True, rotates_by_row=True)
        pool.page_tables[0, 0] = torch.arange(10).flip(0)

        def attention(spans, kernels=kernels, pool=pool):
            built = kernels.build_attn_metadata(pool, np.array(spans, np.int32), 150, False)
            return kernels.attention(pool, torch.from_numpy(built).to(kernels.device), False)

        swapped = attention([[70, 150, 0, 0, 0], [0, 70, 0, 0, 0]])
        queries = swapped.store(qkv.to(kernels.device, copy=True), 1, paged.spec).roll(70, dims=0)
        outputs.append(attention(spans).attend(queries.contiguous(), 1, paged.spec))
    assert_close(*outputs, 2 * paged.tolerance)
