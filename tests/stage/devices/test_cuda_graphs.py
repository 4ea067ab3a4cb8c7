"""The GPU's own logic on a CPU: buckets, fixed buffers, staging, and sizing."""

import random
from itertools import pairwise

import numpy as np
import pytest
import torch

from stage.api import Request, SamplingParams, SetupError
from stage.cache.sizing import GpuMemory, MemoryNeeds, fit_gpu
from stage.devices import open_device
from stage.devices.base import Call
from stage.devices.cuda_graphs import CudaGraphStream, buckets
from stage.kernels.base import KVPool
from stage.kernels.gpu.attention import metadata, tiles
from stage.kernels.gpu.jit import LaunchContext
from stage.settings import StageSettings
from tests.support.devices import dry_run, gpu
from tests.support.devices.gpu import LateCuda
from tests.support.engines import local
from tests.support.models import checkpoints
from tests.support.models.looped import CONFIGS, save_looped

pytestmark = pytest.mark.slow

GIB = 2**30
interpreted = pytest.mark.skipif(gpu.IS_REAL, reason="Triton is compiling for the GPU")


@pytest.mark.parametrize("most", [1, 3, 17, 256, 2048, 5000])
def test_buckets_end_at_the_largest_pass_and_pad_little(most):
    sizes = buckets(most)
    assert (sizes[0], sizes[-1]) == (1, most)
    assert all(0 < high - low <= max(8, low / 4) for low, high in pairwise(sizes))


def combine(attn_metadata, whole, fractions):
    return whole * 2 + attn_metadata[0], fractions + 1


def exercise(seed):
    """Random calls, with and without graphs, collected late. Return the device."""
    cuda, rng = LateCuda(seed), random.Random(seed)
    queue, waiting = CudaGraphStream(cuda, 8), []

    def call(rows, number, plan_size=1):
        columns = np.arange(rows) + number, np.full(rows, number, np.float32)
        return Call(combine, np.full(plan_size, number, np.int32), columns)

    for rows in queue.buckets:
        queue.capture(call(rows, 0))
    for batch in range(200):
        calls = [
            call(rng.choice([1, 2, 3, 8]), batch * 10 + at, rng.choice([1] * 50 + [99, 2**20 + 1]))
            for at in range(rng.randint(1, 3))
        ]
        waiting.append((calls, list(map(queue.run, calls)), queue.record_event()))
        while waiting and (len(waiting) > 2 or waiting[0][2].query()):
            calls, outputs, event = waiting.pop(0)
            event.synchronize()
            assert outputs == [
                [x.tolist() for x in combine(c.attn_metadata, *c.columns)] for c in calls
            ]
    return cuda


@pytest.mark.parametrize("seed", range(5))
def test_the_triton_queue_reuses_staging_but_never_early(seed):
    cuda = exercise(seed)
    assert cuda.max_behind > 4 and cuda.replays > 200
    assert cuda.pins < 40


def test_the_triton_queue_would_be_caught_reusing_staging_early(monkeypatch):
    def record_event(self):
        made = real(self)
        made.staging.free(made.blocks)
        made.blocks = []
        return made

    real = CudaGraphStream.record_event
    monkeypatch.setattr(CudaGraphStream, "record_event", record_event)
    with pytest.raises(AssertionError):
        exercise(0)


@interpreted
def test_triton_padding_writes_only_to_the_scratch_page_and_state(tmp_path):
    """Preparing runs every program on padding alone."""
    folder = save_looped(tmp_path, "huginn_raven")
    stage = local.load(folder, gpu.device(), kv_tokens=32, max_num_batched_tokens=2)
    buffers = stage.buffers
    tensors = buffers.kv.pages, buffers.states, buffers.tokens
    for tensor in tensors:
        tensor.fill_(3)
    buffers.sampling.counts.fill_(3)
    stage.runner._stream._graphs.clear()
    stage.runner.capture_graphs(max_seqs=2, max_drafts=1)
    assert all((tensor[:-1] == 3).all() and (tensor[-1] != 3).any() for tensor in tensors)
    assert (buffers.sampling.counts == 3).all()
    assert [len(tensor) for tensor in buffers.transfer_regions.values()] == [2, 2]


@pytest.fixture
def no_launches(monkeypatch):
    monkeypatch.setattr(
        "triton.runtime.jit.KernelInterface.__getitem__", lambda *_: lambda *_, **__: 0
    )


@pytest.mark.parametrize("model_type", [*CONFIGS, "qwen3"])
def test_no_triton_program_reads_a_value_and_every_common_call_has_a_graph(
    tmp_path, no_launches, monkeypatch, model_type
):
    if model_type == "qwen3":
        checkpoints.save_dense(tmp_path, model_type)
    else:
        save_looped(tmp_path, model_type)
    cuda, runs, real = dry_run.DryCuda(), [], CudaGraphStream.run
    speculate = {} if model_type == "qwen3" else {"speculate": 2, "ridge_rows": 99}
    stage = dry_run.load(tmp_path, cuda, max_num_batched_tokens=40, max_num_seqs=3, **speculate)
    engine, captured = stage.create_engine(local.NoPeers()), cuda.captured
    monkeypatch.setattr(
        CudaGraphStream, "run", lambda self, call: runs.append(call) or real(self, call)
    )

    def programs():
        return [call for call in runs if call.program.__name__ != "write"]

    cuda.replayed = 0
    ways = [{}, {"top_p": 0.5}, {"max_loops": 1}, {"logprobs": 3}, {"logit_bias": ((1, 1.0),)}]
    ways += [{"repetition_penalty": 2, "min_tokens": 3, "stop_token_ids": (9,)}]
    requests = [
        Request(str(n), (1,) * (n * 11 + 1), SamplingParams(5, **w)) for n, w in enumerate(ways)
    ]
    local.run(engine, requests)
    assert cuda.replayed == len(programs()) > 10
    local.run(engine, [Request("rare", (1, 2, 3), dry_run.EVERYTHING)])
    assert cuda.replayed < len(programs()) and cuda.captured == captured


def test_a_decoding_triton_stream_sends_only_its_new_pages(tiny, no_launches, monkeypatch):
    stage, sent, real = dry_run.load(tiny, dry_run.DryCuda()), [], CudaGraphStream.run
    engine = stage.create_engine(local.NoPeers())
    engine.add(Request("a", (1,) * 1000, SamplingParams(64, repetition_penalty=2)))
    while not engine.step():
        pass
    monkeypatch.setattr(
        CudaGraphStream, "run", lambda self, call: sent.append(call) or real(self, call)
    )
    local.run(engine, [])
    writes = [call for call in sent if call.program.__name__ == "write"]
    assert [len(write.columns[0]) for write in writes] == [1] * 4
    assert max(column.size for call in sent for column in call.columns) == 1


@pytest.mark.parametrize(
    "read", [bool, torch.Tensor.tolist, torch.nonzero, lambda x: x + torch.tensor(1)]
)
def test_a_triton_program_that_read_a_value_would_be_caught(read):
    call = Call(lambda _, x: [read(x)], np.zeros(0, np.int32), [np.zeros(1, np.int64)])
    with pytest.raises((RuntimeError, AssertionError)):
        CudaGraphStream(dry_run.DryCuda(), 1).capture(call)


@interpreted
def test_triton_loops_keep_the_device_busy_while_a_delayed_gate_is_read(tmp_path, monkeypatch):
    folder = save_looped(tmp_path, "ouro", num_hidden_layers=1)
    cuda, drained = LateCuda(), []
    cuda.run_some = lambda: None  # nothing runs until it is waited for
    stage = local.load(folder, gpu.device(cuda), exit_mode="delayed", max_num_batched_tokens=2)
    engine = stage.create_engine(local.NoPeers())
    engine.add(Request("a", (1,), SamplingParams(4, exit_threshold=0.999, min_loops=1)))
    while engine.requests:
        engine.step()
        drained.append(cuda.ran == cuda.launches)
    assert not any(drained[:-1])


@pytest.mark.parametrize("seed", range(20))
def test_triton_metadata_covers_each_context_once_within_its_room_for_parts(seed):
    rng = random.Random(seed)
    kv_heads, group, processors = rng.choice([1, 8, 55]), rng.choice([1, 6]), rng.choice([1, 132])
    pages = torch.empty(9, 1, 1, kv_heads, 2, 16, 128, dtype=torch.float16, device="meta")
    pool = KVPool(pages, pages, pages, kv_heads * group, (rng.choice([700, 10**6]),))
    context, is_decode = LaunchContext(pages.device, processors, (9, 0)), seed % 3 == 0
    starts = [int(2 ** rng.uniform(0, 17)) for _ in range(rng.choice([1, 3, 60]))]
    spans = [(at, at + (1 if is_decode else rng.choice([1, 1, 5, 40])), 0, 0) for at in starts]
    positions = [at for start, stop, *_ in spans for at in range(start, stop)]
    plan = tiles.plan(pool, context, pages.dtype, len(positions) + 2, is_decode)
    made = metadata.build(pool, np.array(spans, np.int32), len(positions) + 2, plan)

    ranges, parts = [[] for _ in positions], [[] for _ in positions]
    for row, rows, begin, end, index, first, count in made[made[0] : made[2]].reshape(-1, 7):
        for offset in range(rows):
            ranges[row + offset].append((begin, end))
            parts[row + offset] += [first + index * rows + offset] if count > 1 else []
    for position, read in zip(positions, map(sorted, ranges), strict=True):
        assert read[0][0] <= max(0, position + 1 - pool.windows[0]) and read[-1][1] > position
        assert all(first[1] == second[0] for first, second in pairwise(read))
    merged = {
        row: list(range(first, first + step * count, step))
        for row, first, step, count in made[made[2] : made[3]].reshape(-1, 4).tolist()
    }
    assert merged == {row: sorted(each) for row, each in enumerate(parts) if each and not is_decode}
    used = [part for each in parts for part in each]
    assert len(set(used)) == len(used) and max(map(len, parts)) <= metadata.MAX_PARTS
    room = sum(each.max_parts for each in plan.tilings)
    assert max(used, default=0) < room


def fit(sharers=1, available=80, peak=4, host=1, **settings):
    """Ouro-1.4B on 80 GiB, with its pool in GiB."""
    needs = MemoryNeeds(weights=3 * GIB, narrow_weights=0, page=12 * 2**20 - 2**13, row=2**13)
    memory = GpuMemory(80 * GIB, available * GIB, sharers, peak * GIB)
    fitted = fit_gpu(StageSettings(device="cuda", **settings), needs, memory, host * GIB)
    return round(fitted.kv_tokens * 0.75 / 1024, 1)


def test_a_triton_pool_takes_what_the_measured_peak_leaves_of_the_workers_share():
    assert fit() == 72 - 4 - 1
    assert fit(peak=10) == 72 - 10 - 1
    assert fit(sharers=2, available=44) == 36 - 4 - 1
    assert fit(gpu_memory_utilization=0.5) == 40 - 4 - 1
    assert fit(gpu_memory_utilization=0.1, kv_tokens=1024 * 100) == 75


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sharers": 16}, "3.00 GiB for weights, 2.00 GiB to run .* its share is 4.50 GiB"),
        ({"kv_tokens": 2**20}, "768.00 GiB for KV.* --kv-tokens to 102400"),
        ({"swap_space": 0.5}, "33.4. GiB of the host.s for copies of KV, but its share is 1.00"),
        ({"available": 30}, "needs 71.00 GiB, but other processes leave 30.00 GiB of .* 80.00"),
    ],
)
def test_too_little_memory_for_triton_is_an_error_with_the_numbers(given, message):
    with pytest.raises(SetupError, match=message):
        fit(**given)


def test_the_triton_stage_sizes_its_pool_from_the_trial(tiny, no_launches):
    def pages(peak):
        cuda = dry_run.DryCuda()
        cuda.free_and_total = lambda: (2 * GIB, 2 * GIB)
        cuda.peak = lambda trial: trial() and peak
        stage = dry_run.load(tiny, cuda, kv_tokens=None, max_num_batched_tokens=2)
        assert len(stage.buffers.kv.pages) == stage.profile.pages + 2
        return stage.profile.pages

    page_and_row = 2 * 2 * 2 * 16 * 16 * 4 + 64 * 4
    assert pages(GIB // 4) - pages(GIB // 2) == pytest.approx(GIB // 4 / page_and_row, abs=1)


def test_running_out_of_memory_while_triton_warms_up_is_a_setup_error(tiny, no_launches):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1")

    cuda = dry_run.DryCuda()
    cuda.capture = fail
    with pytest.raises(SetupError, match=r"2\.00 GiB.* lower --max-num-batched-tokens"):
        dry_run.load(tiny, cuda)


@interpreted
def test_the_triton_path_is_refused_without_a_gpu():
    with pytest.raises(SetupError, match="finds no GPU"):
        open_device(StageSettings(device="cuda"), GIB)
    with pytest.raises(SetupError, match="runs only on a CPU"):
        open_device(StageSettings(device="cuda", kernels="reference"), GIB)
