"""Whole clusters on the Triton kernels: on GPUs if there are any, and under the interpreter."""

import os

import pytest
import torch

from tests.support import ROOT
from tests.support.devices import lowest_triton
from tests.support.models import checkpoints
from tests.support.models.looped import Naive, save_looped
from tests.support.serving import cluster

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "degrees", [(1, 1), (2, 1), (2, 2)], ids=["alone", "ranks_2_1", "ranks_2_2"]
)
def test_a_cluster_on_gpus_hands_off_right_and_replaces_a_dead_prefill_worker(tmp_path, degrees):
    if torch.cuda.device_count() < max(degrees):
        pytest.skip("there are too few GPUs")
    folder = save_looped(tmp_path, "ouro")
    prompts = [[(7 * at + length) % 200 for at in range(length)] for length in (1, 16, 35, 130)]
    expected = [Naive(folder).generate(prompt, 12, exit_threshold=0.7)[1] for prompt in prompts]
    options = ["--dtype", "float32", "--max-num-batched-tokens", 48]
    options += ["--set", "stage.tuning_budget_s=0"]  # which still checks, and spares minutes
    options += ["--prefill-tp", degrees[0], "--decode-tp", degrees[1]]
    with cluster.serve(folder, "--device", "cuda", *options) as server:

        def check():
            choices = cluster.at_once(
                lambda prompt: server.complete(prompt, max_tokens=12, exit_threshold=0.7), prompts
            )
            for choice, outputs in zip(choices, expected, strict=True):
                tokens, depths, logprobs = map(list, zip(*outputs, strict=True))
                assert (choice["token_ids"], choice["exit_depths"]) == (tokens, depths)
                assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=1e-3)
                assert choice["pdloop"]["transferred_tokens"] > 0

        check()
        free = torch.cuda.mem_get_info(0)[0]
        server.kill({"pid": server.workers("prefill")[0]["pids"][-1]})
        server.wait_until_whole()
        check()
        # A tiny model's default pool takes GiBs but does not fill a card, so two of them might fit.
        assert torch.cuda.mem_get_info(0)[0] > free - 2**29


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["ouro-tiny", "nanbeige-tiny", "huginn-tiny"])
def test_a_split_cluster_interpreted_by_the_lowest_triton_gives_the_expected_tokens(name):
    """The interpreter is slow, so only the shortest case runs, and only its first tokens."""
    folder = checkpoints.shared(name)
    case = min(checkpoints.expected_cases(folder), key=lambda each: abs(len(each["prompt"]) - 17))
    paths = lowest_triton.folder(), ROOT / "tests/support/devices/interpreted", ROOT
    variables = {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    options = ["--dtype", "float32", "--kv-tokens", 256, "--max-num-seqs", 1, *cluster.PATIENT]
    with cluster.serve(folder, *options, variables=variables) as server:
        choice = server.complete(case["prompt"], max_tokens=4, **case["params"])
        assert choice["token_ids"] == case["token_ids"][:4]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(case["logprobs"][:4], abs=1e-3)
        assert choice["pdloop"]["transferred_tokens"] > 0
        assert server.log.count(f"interpreted by Triton {lowest_triton.VERSION}") == 2
