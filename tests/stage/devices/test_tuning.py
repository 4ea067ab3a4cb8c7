"""Checking and tuning at the first start: bad candidates, the cache and the budget."""

import json
import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from pd.worker.watchdog import WatchedLoop
from stage.api import SetupError
from tests.support.devices import gpu, libraries
from tests.support.devices.low_bits import FORMATS, random_weight
from tests.support.engines import local
from tests.support.models.checkpoints import assert_greedy, save_dense
from tests.support.serving.cluster import until

# isort: split
# Triton is imported only after `gpu` has chosen between compiling and interpreting.
from stage.devices.gpu import GpuDevice
from stage.devices.tuning import Tuner
from stage.devices.tuning_cache import open_cache
from stage.kernels.base import NO_WINDOW, LinearKind, ModelShape, QKNorm, Routing
from stage.kernels.gpu import TritonKernels, rowwise, trials
from stage.kernels.gpu.attention import tiles
from stage.kernels.gpu.linear import FP8_INPUTS, Linear, matmul, weights
from stage.kernels.quantization import FP8, quantize_rows

pytestmark = pytest.mark.slow

SLOW, WRONG, FAST = (matmul.MatmulTile(16, outputs, 256, stages=2) for outputs in (16, 32, 64))
BROKEN = matmul.MatmulTile(16, 24, 256, stages=2)  # Triton takes only powers of two
FAULTY = matmul.MatmulTile(16, 16, 128, stages=2)
UNCAPTURABLE = matmul.MatmulTile(16, 32, 128, stages=2)
OPERATION = "plain matmul of 40 x 96 for up to 16 rows"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/pdloop/tuning"


@pytest.fixture
def start(monkeypatch):
    """Tunes one matmul. `WRONG` drops a term of each sum, and would be the fastest."""
    real, runtimes, captures = matmul.multiply, [], []

    def answer_with_the_fault():
        raise RuntimeError("CUDA error: an illegal memory access\nCompile with TORCH_USE_CUDA_DSA")

    def multiply(context, x, weight, bias, kind, tile):
        if tile == UNCAPTURABLE and captures:
            raise RuntimeError("operation not permitted when stream is capturing")
        if tile == FAULTY:
            runtimes[-1].event = answer_with_the_fault
            answer_with_the_fault()
        x = x * (torch.arange(96, device=x.device) > 0) if tile == WRONG else x
        return real(context, x, weight, bias, kind, tile)

    def capture(real_capture, work, pool):
        captures.append(work)
        try:
            return real_capture(work, pool)
        finally:
            captures.pop()

    def start(*candidates, budget_s=60, card="A", dtype=torch.float16):
        cuda, timed = gpu.cuda(), []
        runtimes.append(cuda)
        kernels = gpu.device(cuda).kernels(dtype)
        layer = kernels.linear(torch.zeros(40, 96), None, LinearKind.PLAIN)

        def seconds(work):
            timed.append(kernels.context.choices[OPERATION])
            return [WRONG, FAST, SLOW].index(timed[-1])

        cuda.name, cuda.seconds, cuda.capture = card, seconds, partial(capture, cuda.capture)
        monkeypatch.setattr(Linear, "candidates", lambda self, rows: candidates)
        every = trials.for_model(kernels, ModelShape(1, 1, 16, False, 8))
        Tuner(cuda, kernels).tune([t for t in every if t.operation == OPERATION], budget_s)
        return kernels.context.choices[layer.operation(1)], timed

    monkeypatch.setattr(matmul, "multiply", multiply)
    return start


def test_the_fastest_right_triton_candidate_is_kept_and_bad_ones_are_named(start, caplog):
    assert start(SLOW, WRONG, BROKEN, FAST) == (FAST, [SLOW, FAST])
    wrong, broken = caplog.messages
    assert f"{WRONG} for the {OPERATION}: it differs from the reference" in wrong
    assert f"{BROKEN} for the {OPERATION}" in broken and "power of 2" in broken


def test_with_no_right_triton_candidate_the_start_fails_and_names_the_operation(start, cache):
    with pytest.raises(SetupError, match=f"no kernel for the {OPERATION} works on the A"):
        start(WRONG, BROKEN)
    assert not list(cache.glob("*.json"))


def test_a_triton_candidate_that_faults_is_named_and_the_next_start_leaves_it_out(start):
    with pytest.raises(SetupError, match=rf"128.* for the {OPERATION} faulted .*illegal memory"):
        start(FAULTY, SLOW, FAST)
    assert start(FAULTY, SLOW, FAST) == (FAST, [SLOW, FAST])


def test_a_worker_that_waits_for_the_triton_search_uses_cpu_so_that_it_is_not_stuck():
    cuda = gpu.cuda()

    def wait():
        with open_cache(cuda, torch.float16):
            pass

    with open_cache(cuda, torch.float16):
        (waiter := threading.Thread(target=wait)).start()
        cpu_s, readings = WatchedLoop.of(waiter, int, float).cpu_s, set()
        until(lambda: readings.add(cpu_s()) or len(readings) > 20)
    waiter.join()


def test_a_triton_choice_is_cached_for_its_card_type_and_versions(start, monkeypatch):
    searched, cached, again = (FAST, [SLOW, FAST]), (FAST, []), partial(start, SLOW, FAST)
    assert [again(), again(), again(card="B"), again()] == [searched, cached, searched, cached]
    assert again(dtype=torch.float32) == searched
    monkeypatch.setattr("triton.__version__", "99")
    assert again() == searched
    monkeypatch.setattr("stage.kernels.gpu.attention.flash.version", lambda: "99")
    assert again() == searched


@pytest.mark.parametrize(
    "content", [b"", b'{"plain', b"\xff\x00", b"[1]", b"7", json.dumps({OPERATION: [1]}).encode()]
)
def test_a_corrupt_triton_cache_is_searched_again_and_mended(start, cache, content):
    start(SLOW, FAST)
    (file,) = cache.glob("*.json")
    file.write_bytes(content)
    assert [start(SLOW, FAST), start(SLOW, FAST)] == [(FAST, [SLOW, FAST]), (FAST, [])]


def test_a_triton_cache_that_cannot_be_written_costs_only_a_warning(start, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, not a folder")
    assert start(SLOW, FAST)[0] == FAST
    assert "set XDG_CACHE_HOME" in caplog.text


def test_with_no_budget_triton_is_still_checked_and_a_later_start_tunes(start, caplog):
    assert start(WRONG, SLOW, FAST, budget_s=0) == (SLOW, [])
    assert "pdloop precompile" in caplog.text
    assert start(WRONG, SLOW, FAST, budget_s=None) == (FAST, [SLOW, FAST])


def test_with_no_budget_a_triton_candidate_must_still_run_in_a_graph(start, caplog):
    assert start(UNCAPTURABLE, SLOW, budget_s=0) == (SLOW, [])
    assert f"{UNCAPTURABLE} for the {OPERATION}: operation not permitted" in caplog.text


def test_of_triton_workers_that_start_together_only_one_searches(start):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: start(SLOW, FAST), range(3)))
    assert sorted(results) == [(FAST, []), (FAST, []), (FAST, [SLOW, FAST])]


def test_every_triton_candidate_passes_the_first_start_and_the_model_runs(tmp_path, cache, caplog):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1}
    shape |= {"num_hidden_layers": 2, "mlp_only_layers": [0], "moe_intermediate_size": 16}
    shape |= {"num_experts": 2, "num_experts_per_tok": 1}
    model, cuda = save_dense(tmp_path, "qwen3_moe", **shape), gpu.cuda()
    if not gpu.IS_REAL:  # the interpreter is too slow to time, so the last candidates win
        times = count(0, -1)
        cuda.seconds = lambda work: next(times)
    with caplog.at_level(logging.WARNING, "stage"):
        stage = local.load(
            tmp_path,
            GpuDevice(cuda, 2**34, 1),
            max_model_len=64,
            max_num_batched_tokens=4,
            tuning_budget_s=None,
        )
    assert caplog.messages == []
    (tokens,) = local.generate(stage.create_engine(local.NoPeers()), [[5, 6]], max_tokens=3)
    assert_greedy(model, [5, 6], [t.id for t in tokens], [t.logprob for t in tokens])

    (file,) = cache.glob("*.json")
    tuned = " ".join(json.loads(file.read_text()))
    kinds = (
        "plain",
        "gated",
        "branch",
        "mixture",
        "decode attention",
        "prompt attention",
        "norm of",
        "sampling",
        "KV copy",
    )
    assert all(kind in tuned for kind in kinds)


@pytest.mark.parametrize(
    "operation",
    ["decode attention", "prompt attention", "norm", "sampling", "KV copy", "SiLU-gated matmul"],
)
def test_the_check_of_each_triton_operation_catches_a_fault(operation, monkeypatch, caplog):
    cuda = gpu.cuda()
    kernels = gpu.device(cuda).kernels(torch.float16)
    layers = (
        kernels.norm(torch.ones(32), 1e-5),
        kernels.linear(torch.ones(32, 32), None, LinearKind.SILU_GATED),
    )
    norm, sample, attention = rowwise.Norm.__call__, kernels.sample, kernels.attention
    monkeypatch.setattr(
        rowwise.Norm,
        "__call__",
        lambda self, x, add=None: norm(self, x, add and add._replace(is_post_norm=False)),
    )
    monkeypatch.setattr(
        rowwise, "act_and_mul", lambda x, _: x.chunk(2, dim=1)[0] * x.chunk(2, dim=1)[1]
    )
    kernels.sample = lambda logits, how, tables: sample(
        logits, how._replace(key=how.key + 1), tables
    )

    def without_norms(given, qkv, layer, spec):
        return attention(*given)(qkv, layer, spec._replace(qk_norm=None))

    kernels.attention = lambda *given: partial(without_norms, given)
    kernels.copy_kv = lambda *_, **__: None
    every = trials.for_model(kernels, ModelShape(1, 1, 16, True, 99))
    *_, trial = (each for each in every if each.operation.startswith(operation))
    with pytest.raises(SetupError, match=f"no kernel for the {operation}"):
        Tuner(cuda, kernels).tune([trial], budget_s=0)
    assert all("differs from the reference" in message for message in caplog.messages)
    del layers


def tune(kernels, shape, operation):
    """Check the first candidate of the first such operation."""
    trial = next(t for t in trials.for_model(kernels, shape) if t.operation.startswith(operation))
    Tuner(gpu.cuda(), kernels).tune([trial], budget_s=0)


def test_triton_tunes_each_format_of_weights_and_of_kv_apart():
    kernels = gpu.device().kernels(torch.float16)
    tables = [torch.ones(8, 256), *(random_weight(name, 8, 256) for name in FORMATS)]
    assert len({kernels.embedding(table).operation(1) for table in tables}) == len(tables)
    shapes = (ModelShape(1, 1, 16, False, 8, kv_dtype=each) for each in (None, torch.int8, FP8))
    names = {trial.operation for shape in shapes for trial in trials.for_model(kernels, shape)}
    assert sum("KV heads" in name for name in names) == 3 * 3  # two attentions and the copy


@pytest.mark.parametrize("name", ["fp8 by 128", "int4 by 32 reordered", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("operation", ["plain matmul", "mixture", "lookup"])
def test_the_triton_check_of_low_bit_weights_passes_unless_a_scale_is_wrong(
    operation, name, monkeypatch
):
    kernels, shape = gpu.device().kernels(torch.float16), ModelShape(1, 1, 16, False, 8)
    pairs = [(random_weight(name, 32, 160), random_weight(name, 160, 16))] * 2
    layers = (
        kernels.embedding(pairs[0][0]),
        kernels.experts(pairs, 2, Routing(1, True), LinearKind.SILU_GATED),
    )
    upload = weights.DeviceWeight.upload

    def with_one_scale_a_row(*given):
        weight = upload(*given)
        weight.tensors.scales[1:] = weight.tensors.scales[0]
        return weight

    tune(kernels, shape, operation)
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ["XDG_CACHE_HOME"] + "-2")
    monkeypatch.setattr(weights.DeviceWeight, "upload", with_one_scale_a_row)
    with pytest.raises(SetupError, match=f"no kernel for the {operation}"):
        tune(kernels, shape, operation)
    del layers


@pytest.mark.parametrize("kv_dtype", [torch.int8, FP8], ids=str)
@pytest.mark.parametrize(("error", "is_right"), [(2**-12, True), (2**-4, False)])
def test_the_triton_check_of_8_bit_kv_forgives_the_last_bit_of_a_key(kv_dtype, error, is_right):
    """A card's RoPE and norms round otherwise than the reference. Here, half of a key is off."""
    kernels = gpu.device().kernels(torch.float16)
    attention, shape = kernels.attention, ModelShape(2, 2, 64, True, 8, 0.125, kv_dtype=kv_dtype)

    def attend(given, qkv, layer, spec):
        norm = spec.qk_norm.weights.clone()
        norm[1, ::2] *= 1 + error
        return attention(*given)(qkv, layer, spec._replace(qk_norm=QKNorm(norm, spec.qk_norm.eps)))

    kernels.attention = lambda *given: partial(attend, given)
    with nullcontext() if is_right else pytest.raises(SetupError, match="no kernel for the decode"):
        tune(kernels, shape, "decode attention")


def with_cudas_division(trial):
    """Divide as CUDA does wherever the Triton kernels' side of a check computes with torch."""

    def on_device(function, *given):
        with libraries.CudaDivision():
            return function(*given)

    def check(plain_check, kernels):
        if not isinstance(kernels, TritonKernels):
            return plain_check(kernels)
        return partial(on_device, on_device(plain_check, kernels))

    return replace(trial, make_check=lambda: partial(check, trial.make_check()))


@pytest.mark.parametrize("kv_dtype", [None, torch.int8, FP8], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_with_cudas_division_triton_keeps_a_candidate_for_every_operation(dtype, kv_dtype, caplog):
    kernels, gated = gpu.device().kernels(dtype), LinearKind.SILU_GATED
    pair = random_weight("int4 by 32 with zeros", 32, 64), random_weight("int8 by row", 64, 16)
    layers = [
        kernels.embedding(random_weight("fp8 by row", 32, 64)),
        kernels.linear(torch.ones(32, 64), None, gated),
        kernels.experts([pair] * 2, 2, Routing(1, True), gated),
        kernels.norm(torch.ones(64), 1e-5),
    ]
    every = trials.for_model(kernels, ModelShape(1, 1, 128, True, 99, 0.1, kv_dtype=kv_dtype))
    tried = [each for each in every if not kv_dtype or "KV heads" in each.operation]
    Tuner(gpu.cuda(), kernels).tune(map(with_cudas_division, tried), budget_s=0)
    assert kernels.context.choices == {each.operation: each.candidates[0] for each in tried}
    assert "dropped" not in caplog.text
    del layers


@pytest.mark.parametrize("dtype", [torch.int8, FP8], ids=str)
def test_rounding_to_eight_bits_gives_the_same_bits_with_cudas_division(dtype):
    x = torch.randn(999, 64, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    with libraries.CudaDivision():
        quotients, (values, scales) = x / 448, quantize_rows(x, dtype)
    assert not torch.equal(quotients, x / 448)
    expected = quantize_rows(x, dtype)
    assert torch.equal(values.float(), expected[0].float()) and torch.equal(scales, expected[1])


def test_the_triton_check_holds_fp8_inputs_to_their_own_reference(monkeypatch, caplog):
    """Against the usual one, their rounding would be too large an error in float16."""
    kernels, weight = gpu.device().kernels(torch.float16), random_weight("fp8 by row", 32, 64)
    linear, shape = kernels.linear(weight, None, LinearKind.PLAIN), ModelShape(1, 1, 16, False, 8)
    tune(kernels, shape, operation := linear.operation(65))
    assert kernels.context.choices[operation] == FP8_INPUTS
    monkeypatch.setattr(trials, "FP8_INPUTS", None)
    tune(kernels, shape, operation)
    assert f"dropped candidate {FP8_INPUTS}" in caplog.text


@pytest.mark.parametrize("is_broken", [False, True])
def test_triton_takes_flash_attention_unless_its_install_is_broken(is_broken, monkeypatch, caplog):
    libraries.install_flash(monkeypatch)
    if is_broken:
        monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    kernels = gpu.device().kernels(torch.bfloat16)
    shape = ModelShape(2, 2, 16, False, 8, 0.25, windows=(300, NO_WINDOW), page_shards=2)
    tune(kernels, shape, "prompt attention")
    assert (tiles.FLASH in kernels.context.choices.values()) != is_broken
    assert (f"dropped candidate {tiles.FLASH}" in caplog.text) == is_broken


def test_triton_ranks_on_different_cards_choose_among_the_same_candidates(monkeypatch):
    """The other rank's card is too old for FP8 inputs, which this one's would take."""
    device = GpuDevice(gpu.cuda(), 2**34, 1)
    kernels, answers = device.kernels(torch.float16), [[8, 6]]
    linear = kernels.linear(random_weight("fp8 by row", 32, 64), None, LinearKind.PLAIN)

    def take_the_first(tuner, tried, budget_s):
        kernels.context.choices |= {each.operation: each.candidates[0] for each in tried}

    monkeypatch.setattr(Tuner, "tune", take_the_first)
    ranks = SimpleNamespace(exchange=lambda own: [list(own), answers.pop() if answers else own])
    device.tune(kernels, ModelShape(1, 1, 16, False, 8), 0, ranks)
    assert kernels.context.choices[linear.operation(65)] != FP8_INPUTS
