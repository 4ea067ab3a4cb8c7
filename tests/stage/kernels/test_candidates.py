"""Each of the GPU's candidates is held to the reference, whichever a card would choose.

With no GPU, the calls into torch's CUDA libraries and into FlashAttention go to stand-ins, which
assert what the real ones demand.
"""

from dataclasses import replace

import pytest
import torch

from stage.kernels.base import NO_WINDOW, LinearKind, ModelShape, Routing
from stage.kernels.quantization import FP8
from stage.kernels.reference import ReferenceKernels
from tests.support.devices import gpu, libraries, replay
from tests.support.devices.kernels import (
    TRITON_16_BITS,
    AttentionSpan,
    Paged,
    assert_close,
    assert_same_rows,
    both,
    mixtures,
    rounding,
)
from tests.support.devices.low_bits import FORMATS, random_weight

# isort: split
# Triton is imported only after `gpu` has chosen between compiling and interpreting.
from stage.kernels.gpu.attention import flash, tiles
from stage.kernels.gpu.attention import paged as paged_kernel
from stage.kernels.gpu.experts import GROUPED_MM
from stage.kernels.gpu.experts import matmul as expert_matmul
from stage.kernels.gpu.linear import CUBLAS, FP8_INPUTS

pytestmark = pytest.mark.slow
interpreted = pytest.mark.skipif(gpu.IS_REAL, reason="it pretends to be another card")
HALVES = ["triton bfloat16", "triton float16"]


def each_candidate(layer, rows):
    """Choose each of a layer's candidates for this many rows in turn."""
    for candidate in layer.candidates(rows):
        layer.context.choices[layer.operation(rows)] = candidate
        yield candidate


def on_card(capability, kind=TRITON_16_BITS):
    tuned, _ = both(kind)
    tuned.context.capability = capability
    return tuned


@pytest.mark.parametrize(
    ("kind", "linear_kind"),
    [*((TRITON_16_BITS, each) for each in LinearKind), ("triton float32", LinearKind.BRANCH)],
)
def test_every_triton_matmul_tile_equals_the_reference(kind, linear_kind):
    """The sizes fill no tile, and the sum has several blocks."""
    tuned, plain = both(kind)
    tuned.context.processors = 99  # so that a branch's sum is split
    weight, bias = torch.randn(138, 601) / 601**0.5, torch.randn(138)
    ours, reference = (each.linear(weight, bias, linear_kind) for each in (tuned, plain))
    for rows in (1, 16, 17, 64):
        x = torch.randn(rows, 601).to(tuned.dtype)
        for candidate in each_candidate(ours, rows):
            out = ours(x.to(tuned.device))
            if linear_kind is LinearKind.BRANCH and candidate != CUBLAS:
                assert len(out) > 1
                out = out.sum(dim=0).to(tuned.dtype)
            assert_close(out, reference(x))


@pytest.mark.parametrize("inputs", [554, 384], ids=["ragged", "whole blocks"])
@pytest.mark.parametrize("name", ["fp8 by 128", "int4 by 128", "int4 by 32 reordered", "nvfp4"])
def test_every_triton_candidate_widens_weights_as_the_reference_does(name, inputs):
    """The sum is split, and a block of inputs is longer than a group, as long, or shorter."""
    tuned, plain = both(TRITON_16_BITS)
    tuned.context.processors, weight = 99, random_weight(name, 137, inputs)
    ours, reference = (each.linear(weight, None, LinearKind.BRANCH) for each in (tuned, plain))
    for rows in (3, 17, 131):
        x = torch.randn(rows, inputs).to(tuned.dtype)
        for candidate in each_candidate(ours, rows):
            out = ours(x.to(tuned.device))
            assert candidate == CUBLAS or len(out) > 1
            assert_same_rows(out, reference(x), rounding(tuned))


@pytest.mark.parametrize("name", FORMATS)
def test_triton_widens_any_format_for_cublas_once_the_rows_are_many(name):
    tuned, plain = both(TRITON_16_BITS)
    weight, bias, x = random_weight(name, 38, 554), torch.randn(38), torch.randn(513, 554)
    ours, reference = (each.linear(weight, bias, LinearKind.PLAIN) for each in (tuned, plain))
    assert CUBLAS not in ours.candidates(64) and ours.candidates(513)[0] == CUBLAS
    x = x.to(tuned.dtype)
    assert_same_rows(ours(x.to(tuned.device)), reference(x), rounding(tuned))


@pytest.mark.parametrize("linear_kind", [LinearKind.SILU_GATED, LinearKind.BRANCH])
@pytest.mark.parametrize("name", ["fp8 by row", "fp8 by 128"])
@pytest.mark.parametrize("kind", HALVES)
def test_triton_with_fp8_inputs_equals_the_reference_that_rounds_them(kind, name, linear_kind):
    """The rows are no multiple of 4. One is zero, and one fails alone."""
    tuned, wide = both(kind)
    weight, x = random_weight(name, 48, 384), torch.randn(67, 384).to(tuned.dtype)
    bias, x[1], x[2, 200] = torch.randn(48) / 9 if linear_kind.is_gated else None, 0, torch.nan
    rounding_inputs = ReferenceKernels(tuned.dtype, has_fp8_inputs=True)
    ours, own, other = (k.linear(weight, bias, linear_kind) for k in (tuned, rounding_inputs, wide))
    if gpu.IS_REAL and FP8_INPUTS not in ours.candidates(len(x)):
        pytest.skip("this card has no such matmul")
    out = ours(x.to(tuned.device)).cpu()
    assert out.isnan().any(dim=1).nonzero().tolist() == [[2]]
    assert_close(out[1], own(x)[1])
    assert_same_rows(out[3:], own(x)[3:], rounding(tuned))
    with pytest.raises(AssertionError):
        assert_same_rows(out[3:], other(x)[3:], rounding(tuned))


@pytest.mark.parametrize(
    ("capability", "kind", "name", "shape", "is_declared", "is_offered"),
    [
        ((9, 0), TRITON_16_BITS, "fp8 by 128", (32, 256), True, True),
        ((8, 9), TRITON_16_BITS, "fp8 by row", (32, 48), True, True),
        ((10, 0), TRITON_16_BITS, "fp8 by row", (32, 48), True, True),
        ((9, 0), TRITON_16_BITS, "fp8 by row", (32, 48), False, False),
        ((8, 6), TRITON_16_BITS, "fp8 by row", (32, 48), True, False),
        ((8, 9), TRITON_16_BITS, "fp8 by 128", (32, 256), True, False),
        ((10, 0), TRITON_16_BITS, "fp8 by 128", (32, 256), True, False),
        ((9, 0), TRITON_16_BITS, "fp8 by 128", (32, 272), True, False),
        ((9, 0), TRITON_16_BITS, "fp8 by row", (40, 48), True, False),
        ((9, 0), TRITON_16_BITS, "fp8 by row", (32, 40), True, False),
        ((9, 0), "triton float32", "fp8 by row", (32, 48), True, False),
    ],
    ids=str,
)
def test_triton_rounds_inputs_only_where_they_are_declared_and_torch_can_take_them(
    capability, kind, name, shape, is_declared, is_offered, monkeypatch
):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    weight = replace(random_weight(name, *shape), allows_fp8_inputs=is_declared)
    linear = on_card(capability, kind).linear(weight, None, LinearKind.PLAIN)
    offered = [FP8_INPUTS in linear.candidates(rows) for rows in (64, 65, 513)]
    assert offered == [False, is_offered, is_offered]
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert (FP8_INPUTS in linear.candidates(65)) == (is_offered and name == "fp8 by row")


@interpreted
def test_triton_converts_fp8_alike_with_and_without_the_hardware(monkeypatch):
    """Every finite weight is widened, and KV is rounded, as on a card before sm_89."""
    monkeypatch.setattr(gpu.LateCuda, "capability", (8, 0))
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes[codes & 127 < 127].view(FP8)
    weight = replace(random_weight("fp8 by row", 1, 254), values=values[None])
    paged = Paged("triton", 1, 1, 64, pages=4, kv_dtype=FP8)
    tables = (each.embedding(weight).lookup(torch.tensor([0])) for each in paged.kernels)
    assert torch.equal(*tables)
    steps = values.float()
    heads = torch.cat([steps, (steps[1:] + steps[:-1]) / 2, torch.randn(63 * 60 - 507)])
    heads = torch.cat([heads.view(60, 63), torch.full((60, 1), 448)], dim=1)  # so the scale is 1
    qkv = torch.cat([torch.zeros_like(heads), heads, heads], dim=1)
    assert_same_rows(*paged.attend([AttentionSpan(0, 60, 0, range(4))], qkv), paged.tolerance)
    paged.assert_same_pages()


def skewed_logits(rows, count):
    """The second expert is always chosen, and the first never."""
    return torch.randn(rows, count) + torch.tensor([-99, 99, *[0] * (count - 2)])


@pytest.mark.parametrize("sides", [(150, 69), (64, 24)], ids=["odd", "multiples of 8"])
def test_every_triton_candidate_for_experts_equals_the_reference(sides):
    tuned, ours, reference = mixtures(TRITON_16_BITS, 5, *sides, Routing(2, True))
    (mixture,), tried = tuned.mixtures, []
    for rows in (1, *mixture.row_limits, 131):
        x, logits = torch.randn(rows, sides[0]), skewed_logits(rows, 5)
        for candidate in each_candidate(mixture, rows):
            assert_close(ours(x, logits), reference(x, logits))
            tried.append(candidate)
    assert gpu.IS_REAL or (GROUPED_MM in tried) == (sides == (64, 24))


@pytest.mark.parametrize("name", ["fp8 by 128", "int4 by 32 with zeros"])
def test_every_triton_tile_for_low_bit_experts_equals_the_reference(name):
    tuned, _ = pair = both("triton float16")
    weights = [(random_weight(name, 2 * 42, 256), random_weight(name, 256, 42)) for _ in range(3)]
    how = 3, Routing(1, False), LinearKind.SILU_GATED
    ours, reference = (each.experts(iter(weights), *how) for each in pair)
    for rows in (2, 25, 131):
        x, logits = torch.randn(rows, 256).half(), torch.randn(rows, 3).half()
        for _ in each_candidate(ours, rows):
            out = ours(x.to(tuned.device), logits.to(tuned.device))
            assert_same_rows(out, reference(x, logits), rounding(tuned))


@interpreted
@pytest.mark.parametrize("sizes", [[17, 17, 17, 17], [0, 68, 0, 0], [1, 1, 1, 65], [1, 0, 1, 0]])
def test_the_triton_grid_has_a_program_for_each_block_of_any_routing(sizes, monkeypatch):
    """So a popular expert takes more programs, and not longer ones."""
    tuned, ours, reference = mixtures("triton", 4, 16, 8, Routing(1, True))
    (mixture,), found, find = tuned.mixtures, [], expert_matmul._find_block
    x, logits = torch.randn(sum(sizes), 16), torch.eye(4).repeat_interleave(torch.tensor(sizes), 0)
    mixture.context.choices[mixture.operation(len(x))] = mixture.candidates(1)[0]

    def noted(*given):
        expert, *rest = find(*given)
        found.append(expert.handle.data.item())
        return expert, *rest

    monkeypatch.setattr(replay, "is_on", False)
    monkeypatch.setattr(expert_matmul, "_find_block", noted)
    assert_close(ours(x, logits), reference(x, logits))
    assert [found.count(expert) for expert in range(4)] == [2 * -(-size // 16) for size in sizes]


@pytest.mark.parametrize(
    ("capability", "kind", "count", "is_offered"),
    [
        ((9, 0), TRITON_16_BITS, 2, True),
        ((10, 0), TRITON_16_BITS, 2, True),
        ((8, 9), TRITON_16_BITS, 2, False),
        ((12, 0), TRITON_16_BITS, 2, False),
        ((9, 0), "triton float16", 2, False),
        ((9, 0), TRITON_16_BITS, 1024, False),
    ],
    ids=str,
)
def test_triton_offers_the_grouped_matmul_only_where_it_reads_no_offset_on_the_host(
    capability, kind, count, is_offered
):
    weights = [(torch.zeros(16, 8), torch.zeros(8, 8))] * count
    mixture = on_card(capability, kind).experts(
        weights, count, Routing(1, True), LinearKind.SILU_GATED
    )
    assert (GROUPED_MM in mixture.candidates(10**5)) == is_offered


def attend_with(paged, candidate, is_decode=False):
    context = paged.kernels[0].context
    context.choices[tiles.operation(paged.pools[0], is_decode)] = candidate
    context.processors = 4


@pytest.mark.parametrize(
    "tile", [*tiles.NARROW_TILES, *tiles.WIDE_TILES, *tiles.LARGE_TILES], ids=str
)
def test_every_triton_attention_tile_equals_the_reference(tile):
    """The two long contexts are split, and one of their splits holds only the new token."""
    paged, tables = Paged(TRITON_16_BITS, 4, 2, 16, pages=44), [range(17), range(17, 43), [43]]
    if tile in tiles.LARGE_TILES and not paged.kernels[0].context.has_large_tiles:
        pytest.skip("this card has too little shared memory")
    attend_with(paged, tile, is_decode=tile in tiles.NARROW_TILES)
    stops = list(zip([256, 400, 3], tables, strict=True))
    paged.assert_attends([AttentionSpan(0, stop, 0, table) for stop, table in stops])
    for more in range(2):
        paged.assert_attends([AttentionSpan(n + more, n + more + 1, 0, each) for n, each in stops])
    assert not paged.kernels[0].context.counters.any()


@interpreted
@pytest.mark.parametrize(("window", "unmasked", "masked"), [(NO_WINDOW, 8, 1), (300, 3, 3)])
def test_a_wide_triton_tile_masks_only_the_blocks_at_its_edges(
    window, unmasked, masked, monkeypatch
):
    paged, is_masked = Paged(TRITON_16_BITS, 1, 1, 16, pages=36, window=window), []
    paged.assert_attends([AttentionSpan(0, 512, 0, range(36))])
    add_block = paged_kernel._add_block

    def noted(softmax, q, block, is_seen, *rest):
        is_masked.append(is_seen is not None)
        return add_block(softmax, q, block, is_seen, *rest)

    monkeypatch.setattr(replay, "is_on", False)
    monkeypatch.setattr(paged_kernel, "_add_block", noted)
    paged.assert_attends([AttentionSpan(512, 570, 0, range(36))])
    assert (is_masked.count(False), is_masked.count(True)) == (unmasked, masked)


@pytest.fixture
def with_flash(monkeypatch):
    if not gpu.IS_REAL:
        libraries.install_flash(monkeypatch)
    elif not flash.version() or gpu.cuda().capability[0] != 9:
        pytest.skip("FlashAttention 3 is not installed, or this card is no Hopper")


@pytest.mark.usefixtures("with_flash")
@pytest.mark.parametrize(("window", "shards"), [(NO_WINDOW, 1), (21, 2)])
@pytest.mark.parametrize("kind", HALVES)
def test_flash_attention_beside_triton_equals_the_reference(kind, window, shards):
    """Long spans at different depths lie between short ones, first, last, or one after another."""
    paged = Paged(kind, 4, 2, 64, pages=28, window=window, shards=shards)
    attend_with(paged, tiles.FLASH)
    tables = torch.randperm(28).view(4, 7).tolist()
    spans = [AttentionSpan(0, 0, *each) for each in zip([0, 2, 2, 0], tables, strict=True)]
    for lengths in [(17, 1, 40, 16), (2, 17, 17, 17), (9, 9, 1, 1), (17, 17, 17, 17), (1, 1, 1, 2)]:
        spans = [
            span._replace(start=span.stop, stop=span.stop + length)
            for span, length in zip(spans, lengths, strict=True)
        ]
        paged.assert_attends(spans)
    paged.assert_same_pages()


@pytest.mark.parametrize(
    ("change", "is_offered"),
    [
        ({}, True),
        ({"is_installed": False}, False),
        ({"capability": (10, 0)}, False),
        ({"kind": "triton float32"}, False),
        ({"kv_dtype": FP8}, False),
        ({"head_dim": 100}, False),
        ({"head_dim": 512}, False),
    ],
    ids=str,
)
def test_triton_offers_flash_attention_only_where_it_is_installed_and_applies(
    change, is_offered, monkeypatch, tmp_path
):
    given = {"capability": (9, 0), "kind": TRITON_16_BITS, "is_installed": True} | change
    if given["is_installed"]:
        (info := tmp_path / "flash_attn_3-3.0.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: flash_attn_3\nVersion: 3.0.0\n")
    kernels = on_card(given["capability"], given["kind"])
    monkeypatch.setattr(flash, "version", flash.version.__wrapped__)
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    shape = ModelShape(2, 1, given.get("head_dim", 64), False, 8, kv_dtype=given.get("kv_dtype"))
    offered = tiles.candidates(shape, kernels.context, kernels.dtype, is_decode=False)
    assert (tiles.FLASH in offered) == is_offered
