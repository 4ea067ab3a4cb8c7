"""Whatever moves KV within an engine moves the scales of 8-bit KV too."""

import pytest
import torch

from tests.support.engines import local
from tests.support.models.looped import save_looped
from tests.support.models.quantized import TOLERANCE

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("kind", ["int8", "fp8"])]

PROMPTS = [[(n + 7 * i) % 256 for i in range(n)] for n in (15, 16, 17, 30)]
EXITS = {"exit_threshold": 0.7, "min_loops": 1}


@pytest.fixture(scope="module")
def ouro(tmp_path_factory):
    return save_looped(tmp_path_factory.mktemp("ouro"), "ouro")


def generate(folder, kind, params, **settings):
    stage = local.load(folder, kv_cache_dtype=kind, **settings)
    engine = stage.create_engine(local.NoPeers())
    stage.buffers.transfer_regions["pages"].view(torch.uint8).fill_(255)  # so no scale is a number
    outputs = local.generate(engine, PROMPTS, max_tokens=12, **params)
    return [token for tokens in outputs for token in tokens], engine.scheduler


def assert_same(tokens, expected):
    assert [(t.id, t.depth) for t in tokens] == [(t.id, t.depth) for t in expected]
    assert [t.logprob for t in tokens] == pytest.approx(
        [t.logprob for t in expected], abs=TOLERANCE
    )


def test_an_early_exit_copies_scales_to_the_loops_that_it_skips(ouro, kind):
    tokens, _ = generate(ouro, kind, EXITS)
    assert len({token.depth for token in tokens}) > 2
    assert_same(tokens, generate(ouro, kind, EXITS, kernels="reference")[0])


def test_a_swapped_request_goes_on_with_the_same_output(ouro, kind):
    tokens, scheduler = generate(ouro, kind, EXITS, kv_tokens=64, swap_space=10, watermark=0)
    assert scheduler.preemptions["copy"]
    assert_same(tokens, generate(ouro, kind, EXITS)[0])


def test_speculation_gives_the_output_of_plain_decoding(ouro, kind):
    tokens, scheduler = generate(ouro, kind, {}, speculate=2, ridge_rows=1000)
    assert 0 < scheduler.speculator.accepted < scheduler.speculator.drafted
    assert_same(tokens, generate(ouro, kind, {})[0])
