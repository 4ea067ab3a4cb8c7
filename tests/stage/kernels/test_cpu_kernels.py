"""What only the CPU kernels do. `test_operations` holds them to the reference."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import numba
import numpy as np
import pytest
import torch

from stage.cache.layout import PageLayout
from stage.kernels import noise
from stage.kernels.base import NO_WINDOW, AttentionSpec, Branch, KVPool, LinearKind, Routing
from stage.kernels.cpu import CpuKernels, onednn
from stage.kernels.cpu.attention import PagedAttention
from stage.kernels.cpu.graph import POOL, GraphMemory
from stage.kernels.cpu.linear import on_amx
from stage.kernels.cpu.primitives import operands, simd
from stage.kernels.cpu.primitives.jit import array
from stage.kernels.cpu.primitives.softmax import exp, exp2, rough_exp2
from stage.kernels.quantization import QuantizedWeight
from stage.kernels.reference import ReferenceKernels
from tests.stage.kernels import test_low_bits, test_operations
from tests.stage.kernels.test_operations import DTYPES, assert_close
from tests.support.devices.kernels import AttentionSpan, Paged
from tests.support.devices.low_bits import random_weight

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


def test_onednn_equals_the_reference(dtype):
    if not onednn.is_available(dtype):
        pytest.skip(f"oneDNN has no {dtype} on this CPU")
    weight, bias, x = ((torch.randn(shape) / 3).to(dtype) for shape in [(37, 23), 37, (5, 23)])
    expected = ReferenceKernels(dtype).linear(weight, bias, LinearKind.PLAIN)(x)
    assert_close(onednn.OneDnnLinear(weight, bias)(x), expected)


def test_a_cpu_with_a_matrix_unit_does_without_the_private_onednn_operators(monkeypatch):
    monkeypatch.setattr(onednn, "_cpu_flags", lambda: {"bf16"})
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    weight, x = torch.eye(16).bfloat16(), torch.randn(3, 16).bfloat16()
    assert torch.equal(CpuKernels(torch.bfloat16).linear(weight, None, LinearKind.PLAIN)(x), x)


def test_a_row_does_not_depend_on_its_batch(dtype):
    multiply = CpuKernels(dtype).linear(torch.randn(48, 200).bfloat16(), None, LinearKind.PLAIN)
    x = torch.randn(161, 200).to(dtype)
    assert torch.equal(multiply(x), torch.cat([multiply(row[None]) for row in x]))


@pytest.mark.parametrize("name", ["int8 by row", "fp8 by 128", "int4 by 32 with zeros", "nvfp4"])
def test_a_row_does_not_depend_on_its_place_in_a_tile_of_low_bit_weights(name):
    multiply = CpuKernels(torch.float32).linear(
        random_weight(name, 48, 298), None, LinearKind.PLAIN
    )
    x = torch.randn(23, 298)
    assert torch.equal(multiply(x), torch.cat([multiply(row[None]) for row in x]))


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_fp4_is_widened_exactly_for_amx_on_any_cpu(name):
    """The scales of whole rows are left for the sums."""
    weight = random_weight(name, operands.COLUMNS, 640)
    _, arrays, offsets, _ = CpuKernels(torch.bfloat16).embedding(weight)._operands
    widened = simd.aligned.py_func(320, 2 * operands.COLUMNS, np.int16)
    numba.njit(lambda *given: on_amx._widen(given[0], given[1], 0, 0, given[2]))(
        widened, arrays, offsets
    )
    pairs = torch.from_numpy(widened).view(torch.bfloat16).view(320, -1, 2).transpose(0, 1)
    assert torch.equal(pairs.flatten(1).float(), replace(weight, row_scales=None).dequantize())


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_fp4_stays_as_narrow_as_it_was_stored(name):
    weight = random_weight(name, 128, 2880)
    _, arrays, _, _ = CpuKernels(torch.float32).embedding(weight)._operands
    held = arrays.values, arrays.group_scales, arrays.column_scales
    stored = weight.values, weight.scales, weight.row_scales
    assert [x if x is None else x.nbytes for x in held] == [
        x if x is None else x.nbytes for x in stored
    ]


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("inputs", [512, 576, 2048])
def test_the_largest_integer_products_do_not_overflow_their_sums(inputs, has_zeros):
    values = torch.tensor([[0], [255]], dtype=torch.uint8).repeat(1, inputs)
    scales = torch.ones(2, 1, dtype=torch.float16 if has_zeros else torch.float32)
    weight = QuantizedWeight(values, scales, inputs, 8, ~values[:, :1] if has_zeros else None)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, inputs)
    multiply = CpuKernels(torch.float32).linear(weight, None, LinearKind.PLAIN)
    assert_close(multiply(x), x @ weight.dequantize().T)


@pytest.mark.parametrize("kv_dtype", [None, torch.int8], ids=str)
def test_a_row_of_attention_does_not_depend_on_its_chunk(kv_dtype):
    whole, pieces = (Paged("numba", 6, 2, 24, pages=10, kv_dtype=kv_dtype) for _ in range(2))
    span = AttentionSpan(0, 150, 0, list(range(10)))
    qkv, bounds = whole.random_rows([span]), pairwise([0, 1, 2, 61, 67, 68, 127, 128, 129, 150])
    rows = [pieces.attend([span._replace(start=a, stop=b)], qkv[a:b])[0] for a, b in bounds]
    assert torch.equal(torch.cat(rows), whole.attend([span], qkv)[0])


@pytest.mark.parametrize(("copies", "is_recorded"), [(1, True), (2**14, False)])
def test_a_large_pass_is_not_recorded_if_torch_s_results_would_hold_much_memory(
    copies, is_recorded
):
    sizes = []

    def loop(state, attention):
        sizes.append(len(state))
        return state.repeat(1, copies)[:, :16]

    captured = CpuKernels(torch.float32).capture(loop)
    for _ in range(4):
        captured(torch.ones(40, 16), PagedAttention(None, torch.zeros(40, 4), False))
    assert sizes.count(40) == (2 if is_recorded else 4)


@pytest.mark.parametrize("library", [False, True], ids=["own matmul", "oneDNN"])
def test_a_captured_loop_follows_new_states_spans_and_experts_through_torch_operations(library):
    torch.manual_seed(0)
    kernels, weight, bias = CpuKernels(torch.float32), torch.randn(48, 16), torch.randn(48)
    own = kernels.linear(weight, bias, LinearKind.PLAIN)
    project = onednn.OneDnnLinear(weight, bias) if library else own
    norm = kernels.norm(torch.randn(16), 1e-5)
    pairs = [(torch.randn(10, 16), torch.randn(16, 5)) for _ in range(4)]
    mixture = kernels.experts(pairs, 4, Routing(2, True), LinearKind.SILU_GATED)

    def loop(state, attention):
        qkv = project(norm(state))
        q, k, _ = qkv.split(16, dim=1)
        q.copy_(k * 2)
        qkv[:, 0] = state.max(dim=1).values
        return torch.cat(
            [
                norm(state, add=Branch(attention(qkv, 0, AttentionSpec(0.25)))),
                mixture(state, qkv[:, :4].contiguous()),
            ],
            dim=1,
        )

    captured = kernels.capture(loop)
    pages, rotation = (6, *PageLayout(1, 1, 16, 4).shape), torch.rand(1, 96, 2, 8)
    tables = torch.tensor([[[2, 0, 5, 3, 1, 4]]], dtype=torch.int32)
    ours, plain = (KVPool(torch.zeros(pages), tables, rotation, 1, (NO_WINDOW,)) for _ in range(2))
    start = 0
    for rows in [1, 3, 20, 20, 1, 9, 9, 3, 20, 9, 1]:  # a large size is recorded when it recurs
        spans = np.array([[start, start + rows, 0, 0]], np.int32)
        spans = torch.from_numpy(kernels.build_attn_metadata(ours, spans, rows, False))
        state, start = torch.randn(rows, 16), start + rows
        result = captured(state.clone(), kernels.attention(ours, spans, False))
        assert torch.equal(result, loop(state, kernels.attention(plain, spans, False)))


def test_graphs_reuse_memory_only_once_its_last_view_is_gone():
    memory, like = GraphMemory(), torch.empty(5, 7)
    first = memory.empty_like(like)
    address, view = first.data_ptr(), first[2:]
    del first
    second = memory.empty_like(like)
    assert second.data_ptr() != address
    del view
    assert memory.empty_like(like).data_ptr() == address


@pytest.mark.parametrize("rows", [1, 8, 161])
def test_a_result_does_not_depend_on_the_number_of_threads(dtype, rows):
    weight, x = torch.randn(600, 200).bfloat16(), torch.randn(rows, 200).to(dtype)
    multiply = CpuKernels(dtype).linear(weight, None, LinearKind.SILU_GATED)
    POOL.resize(3)
    try:
        shared = [multiply(x) for _ in range(50)]
    finally:
        POOL.resize(1)
    assert all(torch.equal(each, multiply(x)) for each in shared)


def test_every_half_of_the_seed_and_the_position_change_the_noise():
    seeds = [0, 1, -1, 2**32, 2**32 + 1, 2**63 - 1, -(2**63)]
    keys = [[noise.key(noise.seed_word(seed), at) for at in range(50)] for seed in seeds]
    assert len(np.unique(keys)) == 350
    words = np.array([[noise.seed_word(seed)] for seed in seeds])
    assert noise.key(words, np.arange(50)).tolist() == keys


def test_exp_is_accurate_to_float32():
    x = -np.geomspace(1e-6, 86, 2000, dtype=np.float32)
    ours = list(map(numba.njit(lambda value: exp(value)), x))
    np.testing.assert_allclose(ours, np.exp(x.astype(float)), rtol=2**-22)


def test_exp2_is_accurate_to_float32():
    x = np.geomspace(1e-6, 125, 2000, dtype=np.float32)
    x, power = np.concatenate([x, -x]), numba.njit(lambda value: exp2(value))
    np.testing.assert_allclose(list(map(power, x)), np.exp2(x.astype(float)), rtol=2**-22)
    assert power(np.float32(-np.inf)) == 0


def test_the_rough_exp_is_well_within_the_rounding_of_bfloat16():
    x = -np.geomspace(1e-6, 125, 2000, dtype=np.float32)
    rough = numba.njit(lambda value: rough_exp2(value))
    ours = list(map(rough, x))
    np.testing.assert_allclose(ours, np.exp2(x.astype(float)), rtol=2**-8 / 20)
    assert rough(np.float32(-np.inf)) == 0


@pytest.mark.skipif(operands.VECTORS == 1, reason="the other tests already run the narrow tile")
def test_the_same_source_is_right_for_a_cpu_with_only_avx2():
    lesser = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    chosen = "(numba and (attention or linear or experts) or narrowing) and (float32 or bfloat16)"
    chosen = f"test_low_bits and numba and float32 and int8 or not test_low_bits and {chosen}"
    files = __file__, test_operations.__file__, test_low_bits.__file__
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", chosen]
    run = subprocess.run(command, env=os.environ | lesser)
    assert run.returncode == 0


@pytest.mark.parametrize("narrow_type", DTYPES[1:], ids=str)
def test_narrowing_rounds_as_torch_does(narrow_type):
    @numba.njit
    def convert(out, x):
        for i in range(len(x)):
            out[i] = simd.narrow(x[i], out)

    ties = 1 + torch.arange(4096) / 4096
    x = torch.cat([ties, -ties, torch.tensor([0, 1e-30, 3.4e38, torch.inf, torch.nan])])
    out = torch.empty(len(x), dtype=narrow_type)
    convert(array(out), array(x))
    torch.testing.assert_close(out, x.to(narrow_type), atol=0, rtol=0, equal_nan=True)
