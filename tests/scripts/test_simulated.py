"""The engine on the timed simulated GPU: its launches, and that the simulation can show a stall."""

import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stage.api import SamplingParams
from tests.support import ROOT
from tests.support.devices import dry_run
from tests.support.engines import local

sys.path.append(str(ROOT / "scripts/bench"))
from lib import decoding, timed_cuda

pytestmark = pytest.mark.slow

# An MLP of experts takes six launches, whichever matmul the others use. Dory's gates and its
# interpolation are operations of their own.
MORE_LAUNCHES = {"qwen3_moe": 11, "gpt_oss": 11, "dory": 20}
LAYERS = {"huginn_raven": "n_layers_in_recurrent_block"}


def simulate(folder, model_type, layers, cuda, **settings):
    config = dry_run.MODELS[model_type] | {LAYERS.get(model_type, "num_hidden_layers"): layers}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
    return timed_cuda.simulated_stage(folder, cuda, max_model_len=2048, **settings)


@pytest.mark.parametrize(
    ("takes_cublas", "launches"), [(True, 8), (False, 7)], ids=["cuBLAS", "Triton"]
)
@pytest.mark.parametrize(
    "model_type", [*dry_run.LAUNCHED["bfloat16"], "gpt_oss", "dory", "ministral3"]
)
def test_a_dense_decode_layer_takes_at_most_eight_launches(
    tmp_path, model_type, takes_cublas, launches
):
    def launches_of_a_loop(layers):
        """By the number of streams. One stream's context is split, and 65 are left to cuBLAS."""
        cuda, counts = timed_cuda.TimedCuda(timed_cuda.Card()), {}
        cuda.capture = lambda work, pool: work  # which is quicker, and launches the same
        settings = {"loops": 1, "max_num_batched_tokens": 512, "takes_cublas": takes_cublas}
        with simulate(tmp_path, model_type, layers, cuda, **settings) as stage:
            engine, launch, seen = stage.create_engine(local.NoPeers()), cuda.launch, []
            cuda.launch = lambda work: (launch(work), seen.append(len(cuda.kernels)))
            for streams, context in [(1, 400), (65, 1)]:
                with decoding.steady(engine, streams, context, SamplingParams(999)):
                    seen.clear()
                    decoding.decode(engine, 3)  # the first may have been queued already
                    counts[streams] = max(seen)
        return Counter(counts)

    added = launches_of_a_loop(6) - launches_of_a_loop(5)
    if more := MORE_LAUNCHES.get(model_type):
        assert added == {1: more, 65: more}
    else:
        assert added == {1: launches, 65: 8}


@pytest.mark.parametrize(("host_s", "low", "high"), [(0, 0, 0.001), (3, 0.2, 0.9)])
def test_the_device_idles_only_if_the_host_takes_longer_than_a_token(tmp_path, host_s, low, high):
    """The card is so slow, at about a second a loop, that the real host's time does not count."""
    cuda = timed_cuda.TimedCuda(timed_cuda.Card(bytes_per_s=2e8))
    with simulate(tmp_path, "ouro", 2, cuda, max_num_batched_tokens=2) as stage:
        engine = stage.create_engine(local.NoPeers())
        params = SamplingParams(99, repetition_penalty=1.1, logprobs=2)
        with decoding.steady(engine, 2, 3, params):
            busy_s, began, made = cuda.busy_s, cuda.free_at, 0
            while made < 40:
                outputs = len(engine.step())
                made += outputs
                cuda.spend(outputs * (1 + 2 * host_s))  # as if on sending them
            assert low <= round(1 - (cuda.busy_s - busy_s) / (cuda.free_at - began), 6) <= high


def test_a_group_halves_the_reading_of_weights_and_pays_for_two_collectives_a_layer(tmp_path):
    def seconds(degree, layers, collective_s):
        cuda = timed_cuda.TimedCuda(timed_cuda.Card(bytes_per_s=1e9, collective_s=collective_s))
        settings = {"degree": degree, "loops": 1, "max_num_batched_tokens": 1}
        with simulate(tmp_path, "ouro", layers, cuda, **settings) as stage:
            engine = stage.create_engine(local.NoPeers())
            began = cuda.busy_s
            local.generate(engine, [[1]], max_tokens=1)
            return cuda.busy_s - began

    def layer_s(degree, collective_s):
        return seconds(degree, 2, collective_s) - seconds(degree, 1, collective_s)

    weight_bytes = 2 * 2048 * (4 * 2048 + 3 * 5632)
    assert layer_s(2, 1) - layer_s(1, 1) == pytest.approx(2 - weight_bytes / 2 / 1e9, abs=0.001)


def test_beside_threads_a_copy_takes_real_time_and_a_held_up_launch_counts():
    cuda = timed_cuda.TimedCuda(timed_cuda.Card(pcie_bytes_per_s=1e4))
    page, staged = torch.empty(500, dtype=torch.uint8, device=cuda.device), cuda.pinned(500)
    with ThreadPoolExecutor(1, initializer=cuda.use_own_stream) as thread, cuda.beside_threads():
        began = cuda.now()
        cuda.launch(lambda: thread.submit(staged.copy_, page).result())
        assert cuda.free_at - began > 0.04
