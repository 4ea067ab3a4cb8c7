"""The default size of a batch, on a model of a card whose peak grows with the rows of a pass."""

import pytest

from stage.collectives import SINGLE_RANK
from stage.models.checkpoint import Checkpoint
from stage.runner.model_runner import ModelRunner
from stage.settings import StageSettings
from stage.startup.stage import Stage
from tests.support.devices.dry_run import DryCuda, DryGpu
from tests.support.models.checkpoints import save_dense

GIB = 2**30
ROW_BYTES = 2**20
# Long chunks take 8 GiB and 1 GiB is kept back, so the rest holds less than the model's context.
TIGHT = {
    "gpu_memory_utilization": (9 + 1 / 128) / 80,
    "hf_overrides": {"max_position_embeddings": 2**16},
}


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    save_dense(folder, "qwen3_moe")
    return folder


@pytest.fixture(autouse=True)
def no_graphs(monkeypatch):
    monkeypatch.setattr(ModelRunner, "capture_graphs", lambda *_, **__: None)


def load(folder, is_prefill=True, gib=80, capability=(9, 0), sharers=1, **given):
    cuda = DryCuda(capability)
    cuda.free_and_total = lambda: (gib * GIB, gib * GIB)
    cuda.peak = lambda trial: trial()[1].buckets[-1] * ROW_BYTES
    settings = StageSettings(load_format="dummy", **given)
    return Stage(Checkpoint(folder), settings, DryGpu(cuda, 0, sharers), is_prefill=is_prefill)


@pytest.mark.parametrize(
    ("given", "budget"),
    [
        ({}, 8192),
        ({"is_prefill": False}, 2048),
        ({"gib": 48}, 2048),
        ({"sharers": 2}, 2048),
        ({"capability": (8, 0)}, 2048),
        ({"kv_tokens": 4096}, 2048),
        ({"max_num_batched_tokens": 2048}, 2048),
        ({"max_num_batched_tokens": 16384, "is_prefill": False}, 16384),
    ],
)
def test_only_a_prefill_worker_of_a_large_card_defaults_to_long_chunks(experts, given, budget):
    stage = load(experts, **given)
    assert stage.settings.max_num_batched_tokens == stage._stream.buckets[-1] == budget


def test_a_dense_model_keeps_the_usual_chunks(tiny):
    assert load(tiny).settings.max_num_batched_tokens == 2048


def test_long_chunks_are_paid_for_by_the_pool_and_pair_with_short_ones(experts):
    prefill, decode = load(experts, **TIGHT), load(experts, is_prefill=False, **TIGHT)
    assert prefill.settings.max_num_batched_tokens == 8192
    assert prefill.buffers.kv.pages.nbytes <= GIB / 128 < decode.buffers.kv.pages.nbytes
    assert prefill.weights.signature == decode.weights.signature
    replacement = load(experts, max_model_len=prefill.max_model_len, **TIGHT)
    assert replacement.settings == prefill.settings


def test_long_chunks_never_stop_a_worker_that_would_start_without_them(experts):
    assert load(experts, gpu_memory_utilization=4 / 80).settings.max_num_batched_tokens == 2048
    decode = load(experts, is_prefill=False, **TIGHT)
    added = load(experts, max_model_len=decode.max_model_len, **TIGHT)
    assert added.settings == decode.settings


@pytest.mark.parametrize("agreed", [0, 1], ids=["a_smaller_card", "a_fuller_card"])
def test_a_rank_takes_long_chunks_only_if_all_can(experts, monkeypatch, agreed):
    answers = iter([[1]] * agreed + [[0]])

    def exchange(numbers):
        return [numbers, next(answers) if numbers == [1] else numbers]

    monkeypatch.setattr(type(SINGLE_RANK), "exchange", staticmethod(exchange))
    assert load(experts).settings.max_num_batched_tokens == 2048
