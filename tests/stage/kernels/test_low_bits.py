"""Low-bit weights and 8-bit KV on each tuned path are held to the plain torch reference."""

from itertools import product

import pytest
import torch

from stage.kernels.base import LinearKind, Routing
from stage.kernels.quantization import E8M0, FP8, QuantizedWeight, quantize
from tests.support.devices.kernels import (
    KINDS,
    PATHS,
    TRITON_16_BITS,
    AttentionSpan,
    Paged,
    assert_same_rows,
    both,
    rounding,
)
from tests.support.devices.low_bits import FORMATS, random_weight

pytestmark = pytest.mark.slow

# The CPU multiplies float16 just as float32, and each further type takes long to compile.
MAIN_KINDS = [kind for kind in KINDS if kind != "numba float16"]
KV_TYPES = pytest.mark.parametrize("kv_dtype", [torch.int8, FP8], ids=["int8", "fp8"])


def assert_same_linear(pair, weight, bias, linear_kind, row_counts):
    ours, reference = (each.linear(weight, bias, linear_kind) for each in pair)
    for rows in row_counts:
        x = torch.randn(rows, weight.shape[1]).to(pair[0].dtype)
        tolerance = rounding(pair[0], weight.values.dtype)
        assert_same_rows(ours(x.to(pair[0].device)), reference(x), tolerance)


@pytest.mark.parametrize(
    ("kind", "name"), [*product(MAIN_KINDS, FORMATS), ("numba float16", "int8 by row")]
)
def test_a_low_bit_linear_equals_the_reference(kind, name):
    """The sizes fill no tile, and the last group is partial."""
    pair = both(kind)
    weight = random_weight(name, 37, 298)
    assert_same_linear(pair, weight, None, LinearKind.PLAIN, (1, 7, 17, 131))


@pytest.mark.parametrize("linear_kind", LinearKind)
@pytest.mark.parametrize("name", ["int8 by row", "int4 by 32 reordered", "nvfp4"])
@pytest.mark.parametrize("kind", PATHS)
def test_each_kind_of_low_bit_linear_equals_the_reference_with_a_bias(kind, name, linear_kind):
    pair = both(kind)
    assert_same_linear(pair, random_weight(name, 64, 128), torch.randn(64), linear_kind, (3, 70))


@pytest.mark.parametrize("name", FORMATS)
def test_triton_keeps_a_weight_as_narrow_as_it_was_stored(name):
    weight = random_weight(name, 64, 256)
    held = both("triton")[0].linear(weight, None, LinearKind.SILU_GATED).weight
    stored = weight.values, weight.scales, weight.zeros, weight.input_order, weight.row_scales
    assert held.nbytes == sum(each.nbytes for each in stored if each is not None)


@pytest.mark.parametrize("dtype", [torch.int8, FP8], ids=["int8", "fp8"])
@pytest.mark.parametrize("kind", PATHS)
def test_a_weight_that_is_rounded_at_load_may_have_any_width(kind, dtype):
    pair = both(kind)
    assert_same_linear(pair, quantize(torch.randn(37, 23), dtype), None, LinearKind.PLAIN, [3])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("kind", PATHS)
def test_a_low_bit_embedding_equals_the_reference_as_a_table_and_as_a_head(kind, name):
    tuned, plain = both(kind)
    weight, tokens = random_weight(name, 70, 138), torch.tensor([0, 69, 64, 63, 64])
    ours, reference = tuned.embedding(weight), plain.embedding(weight)
    assert torch.equal(ours.lookup(tokens.to(tuned.device)).cpu(), reference.lookup(tokens))
    x = torch.randint(-1, 2, (3, 138)).float()  # which int16 holds exactly
    assert_same_rows(ours(x.to(tuned.device)), reference(x), rounding(tuned))


@pytest.mark.parametrize("kind", PATHS)
def test_every_fp8_weight_is_widened_exactly(kind):
    """Each row holds one value, so subnormals count as much as any. Two of them are NaN."""
    tuned, _ = both(kind)
    values = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 16).view(FP8)
    table = tuned.embedding(QuantizedWeight(values, torch.ones(256, 1), 16))
    widened = table.lookup(torch.arange(256, device=tuned.device)).cpu()
    torch.testing.assert_close(widened, values.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("kind", [*PATHS, TRITON_16_BITS])
@pytest.mark.parametrize("scale_dtype", [E8M0, FP8], ids=["mxfp4", "nvfp4"])
def test_every_fp4_value_is_multiplied_by_every_scale(kind, scale_dtype):
    """Each row has one scale. Those of FP8 include the subnormal and the negative ones."""
    tuned, _ = both(kind)
    codes = torch.arange(32, 224) if scale_dtype == E8M0 else torch.arange(256)
    scales = codes[codes & 127 != 127].byte()[:, None].view(scale_dtype)
    values = torch.arange(1, 16 * 16, 34).byte().repeat(len(scales), 1)
    row_scales = torch.ones(len(scales), 1) if scale_dtype == FP8 else None
    weight = QuantizedWeight(values, scales, 16, 4, row_scales=row_scales)
    row = torch.tensor([0.5, 0, 1.5, 1, 3, 2, 6, 4, -0.5, 0, -1.5, -1, -3, -2, -6, -4])
    identity = torch.eye(16, dtype=tuned.dtype, device=tuned.device)
    products = tuned.linear(weight, None, LinearKind.PLAIN)(identity).cpu()
    torch.testing.assert_close(products.T.float(), scales.float() * row, atol=0, rtol=1e-6)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("kind", PATHS)
def test_fp4_equals_the_reference_over_many_stretches_and_in_the_groups_of_a_slice(kind, name):
    pair, whole = both(kind), random_weight(name, 20, 1152)
    for weight in whole, whole.columns(range(24, 48)), whole.columns(range(16, 32)):
        assert_same_linear(pair, weight, None, LinearKind.PLAIN, [2])


@pytest.mark.parametrize("name", ["int8 by row", "fp8 by 128", "int4 by 32 reordered", "nvfp4"])
@pytest.mark.parametrize("kind", [*PATHS, "numba bfloat16", TRITON_16_BITS])
def test_low_bit_experts_equal_the_reference(kind, name):
    """Each expert has its own input order, and one takes more rows than fit in a block."""
    tuned, _ = pair = both(kind)
    weights = [(random_weight(name, 2 * 42, 138), random_weight(name, 138, 42)) for _ in range(3)]
    tolerance = rounding(tuned, weights[0][0].values.dtype)
    if kind == "numba bfloat16":  # each of the two matmuls may round its inputs to int8
        tolerance *= 2
    how = 3, Routing(2, True), LinearKind.SILU_GATED
    ours, reference = (each.experts(iter(weights), *how) for each in pair)
    for rows in (1, 70):
        x, logits = torch.randn(rows, 138).to(tuned.dtype), torch.randn(rows, 3).to(tuned.dtype)
        logits[:, 1] = 3
        outputs = ours(x.to(tuned.device), logits.to(tuned.device)), reference(x, logits)
        assert_same_rows(*outputs, tolerance)


@KV_TYPES
@pytest.mark.parametrize(
    ("kind", "shape"), [*product(MAIN_KINDS, [(4, 2, 24)]), *product(PATHS, [(3, 1, 64)])], ids=str
)
def test_attention_over_8_bit_kv_equals_the_reference(kind, shape, kv_dtype):
    """Chunks and single tokens of differing sizes, on scattered pages whose other bytes are NaN."""
    paged = Paged(kind, *shape, pages=15, kv_dtype=kv_dtype)
    tables = torch.randperm(15).view(3, 5).tolist()
    spans = [AttentionSpan(0, 0, *each) for each in zip([0, 2, 0], tables, strict=True)]
    for lengths in [(1, 15, 40), (1, 1, 1), (20, 2, 33), (1, 1, 1)]:
        spans = [
            span._replace(start=span.stop, stop=span.stop + length)
            for span, length in zip(spans, lengths, strict=True)
        ]
        qkv = paged.random_rows(spans)
        outputs = paged.attend(spans, qkv * (0.2 + torch.rand_like(qkv[:, :1])))
        assert_same_rows(*outputs, paged.tolerance)
    paged.assert_same_pages()


@KV_TYPES
@pytest.mark.parametrize("kind", [*PATHS, "numba bfloat16"])
def test_attention_sees_its_window_of_8_bit_kv_that_is_long_enough_to_split(kind, kv_dtype):
    paged = Paged(kind, 2, 1, 16, pages=20, window=270, kv_dtype=kv_dtype)
    pages = torch.randperm(20).tolist()
    for start, stop in [(0, 300), (300, 301), (301, 304)]:
        paged.assert_attends([AttentionSpan(start, stop, 0, pages)])


@KV_TYPES
@pytest.mark.parametrize("kind", PATHS)
def test_8_bit_kv_is_rounded_to_the_nearest_and_a_tie_to_even(kind, kv_dtype):
    """Every value, every tie and its two neighbours are written. A head of zeros stays zero."""
    paged = Paged(kind, 1, 1, 64, pages=2, kv_dtype=kv_dtype)
    steps = torch.arange(128, dtype=torch.uint8).view(kv_dtype).float().nan_to_num(448)
    ties = (steps[1:] + steps[:-1]) / 2
    sizes = torch.cat([steps, ties, ties.nextafter(steps[1:]), ties.nextafter(steps[:-1])])
    heads = torch.zeros(18 * 63)
    heads[: 2 * len(sizes)] = torch.cat([sizes, -sizes])
    heads = torch.cat([heads.view(18, 63), steps[-1].expand(18, 1)], dim=1)  # so the scale is 1
    heads[-1] = 0
    qkv = torch.cat([torch.zeros_like(heads), heads, heads], dim=1)
    assert_same_rows(*paged.attend([AttentionSpan(0, 18, 0, [0, 1])], qkv), paged.tolerance)
    paged.assert_same_pages()


@KV_TYPES
@pytest.mark.parametrize("bad", [torch.nan, torch.inf], ids=str)
@pytest.mark.parametrize("column", [20, 40], ids=["k", "v"])
@pytest.mark.parametrize("kind", [*PATHS, "numba bfloat16"])
def test_a_nan_in_8_bit_kv_reaches_the_rows_after_it_and_not_those_before(
    kind, column, bad, kv_dtype
):
    """It comes in a chunk, and then in a decoded token of a sequence that reuses the page."""
    paged = Paged(kind, 1, 1, 16, pages=1, kv_dtype=kv_dtype)
    for bounds in ([(0, 6), (6, 7)], [(0, 2), (2, 3), (3, 4), (4, 7)]):
        qkv = paged.random_rows([AttentionSpan(0, 7, 0, [0])])
        qkv[3, column] = bad
        outputs = [paged.attend([AttentionSpan(a, b, 0, [0])], qkv[a:b])[0] for a, b in bounds]
        assert torch.cat(outputs).isfinite().all(dim=1).tolist() == [True] * 3 + [False] * 4


@KV_TYPES
@pytest.mark.parametrize("kind", PATHS)
def test_the_exit_copy_of_8_bit_kv_takes_the_scales_along(kind, kv_dtype):
    paged, pages = Paged(kind, 4, 2, 24, pages=2, layers=8, kv_dtype=kv_dtype), [1]
    for layer in (1, 2, 3, 4):
        paged.assert_attends([AttentionSpan(0, 3, 0, pages)], layer)
    paged.copy_kv([[1, 0, 1, 2], [1, 1, 3, 1], [1, 2, 3, 1], [2, 0, 0, 0]], layers=2)
    paged.assert_same_pages()
    paged.assert_attends([AttentionSpan(3, 4, 0, pages)], layer=6)
