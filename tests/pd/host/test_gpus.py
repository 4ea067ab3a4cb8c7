"""Which GPU each worker gets, and whole clusters on them."""

import asyncio
import json
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from pd.config import Config
from pd.handoff.rank_reader import RankReader
from pd.host import gpus
from pd.launchers.base import LaunchRequest
from pd.launchers.local import LocalLauncher
from router.supervision import Role
from stage.api import SetupError
from stage.collectives import Partition
from stage.settings import StageSettings
from tests.support.models.looped import Naive, save_looped
from tests.support.serving import cluster
from transport.memory import AgentInfo, Region
from transport.reader import NixlReader


@pytest.mark.parametrize(
    ("visible", "count", "workers", "expected"),
    [
        (None, 4, 2, [("0", 1), ("1", 1)]),
        (None, 1, 2, [("0", 2), ("0", 2)]),
        ("3, 1", 2, 3, [("3", 2), ("1", 1), ("3", 2)]),
        ("GPU-a,MIG-b", 2, 2, [("GPU-a", 1), ("MIG-b", 1)]),
        ("2,-1,0", 1, 2, [("2", 2), ("2", 2)]),
        ("", 0, 2, []),
    ],
)
def test_workers_take_the_visible_gpus_in_turn(monkeypatch, visible, count, workers, expected):
    monkeypatch.setattr(gpus, "_count", lambda: count)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    started = []

    async def spawn(*_, env, **__):
        def write(line):
            spec = json.loads(line)
            if spec["stage"]["device"] == "cuda":
                started.append((env["CUDA_VISIBLE_DEVICES"], spec["gpu_sharers"]))

        return SimpleNamespace(stdin=SimpleNamespace(write=write, close=lambda: None))

    async def start_all():
        with closing(LocalLauncher(Config(), Path())) as launcher:
            launcher.assign_slots(dict.fromkeys(range(workers), Role.BOTH))
            for slot in range(workers):
                await launcher.start(LaunchRequest(slot, str(slot), "nowhere", StageSettings()))

    monkeypatch.setattr(asyncio, "create_subprocess_exec", spawn)
    asyncio.run(start_all())
    assert started == expected
    assert gpus.visible("cpu") == []


def test_a_new_worker_takes_the_gpu_that_a_removed_one_left():
    held = {0: ["a"], 1: ["b"], 2: ["c"]}
    assert gpus.assign(["a", "b", "c"], {0: 1, 2: 1, 5: 1}, held)[5] == ["b"]


def test_the_ranks_of_a_group_never_share_a_gpu_though_groups_may_with_a_warning(caplog):
    gpus.assign(list("abc"), {0: 2, 1: 1}, {})
    assert not caplog.text
    assigned = gpus.assign(list("abcd"), {0: 2, 1: 1, 2: 4}, {})
    assert assigned == {0: ["a", "b"], 1: ["c"], 2: ["d", "a", "b", "c"]}
    assert "7 ranks share 4 GPUs" in caplog.text
    with pytest.raises(
        SetupError, match=r"4 ranks needs 4 GPUs, but this host has 2; .* 2 or less"
    ):
        gpus.assign(["a", "b"], {0: 4}, {})


def test_a_worker_sees_only_its_gpu_and_nothing_that_sends_reads_through_the_host():
    environment = {"CUDA_VISIBLE_DEVICES": "2,3", "PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    gpus.GpuShare("3", sharers=1).apply_to(environment)
    ucx = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on", "UCX_CUDA_IPC_CACHE": "n"}
    assert environment == {"CUDA_VISIBLE_DEVICES": "3", **ucx}


@pytest.mark.slow
def test_with_a_driver_the_gpus_are_counted_by_torch(monkeypatch):
    monkeypatch.setattr(gpus.ctypes, "CDLL", lambda name: None)
    assert gpus._count.__wrapped__() == torch.cuda.device_count()


@pytest.mark.slow
def test_device_cuda_with_no_gpu_is_one_line_that_names_the_cause(tiny, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [*cluster.SERVE, str(tiny), "--device", "cuda", "--port", "0"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert run.returncode and "Traceback" not in run.stderr
    assert "--device cuda finds no GPU with CUDA_VISIBLE_DEVICES=;" in run.stderr
    with pytest.raises(SetupError, match="finds no GPU"):
        gpus.visible("cuda")


def test_real_nixl_is_told_that_a_pool_is_on_the_gpu_and_refuses_one_that_is_not(monkeypatch):
    class Impostor(torch.Tensor):
        is_cuda = True

    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    buffers = {name: torch.zeros(4, 256).as_subclass(Impostor) for name in ("pages", "rows")}
    with pytest.raises(SetupError, match="cannot register the pages as VRAM"):
        RankReader("alone", buffers, Partition(), 256)


def test_each_side_of_a_read_is_described_as_the_memory_that_it_is():
    with mock.patch("nixl.nixl_agent") as agent:
        reader = NixlReader("ours", {"pages": Region(0, 8, 4, "DRAM")})
    reader.add_peer("peer", AgentInfo(b"", {"pages": Region(0, 8, 4, "VRAM")}))
    reader.read("peer", "pages", [0], [1])
    described = agent.return_value.get_xfer_descs.call_args_list
    assert [call.args[1] for call in described] == ["DRAM", "VRAM"]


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
