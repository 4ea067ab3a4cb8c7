"""Which GPU each worker gets, and whole clusters on them."""

import asyncio
import errno
import os
import subprocess
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import msgspec
import pytest
import torch

from pd.cluster import precompile
from pd.config import ClusterSettings, Config
from pd.handoff.rank_reader import RankReader
from pd.host import gpus, resources
from pd.launchers import group, ray_actor
from pd.launchers.local import LocalLauncher
from pd.worker.rank import Rank, SecondaryRank
from pd.worker.spec import LaunchRequest
from router.supervision import Role
from stage.api import SetupError
from stage.collectives import PageCut, Partition
from stage.devices.cuda import CudaRuntime
from stage.settings import StageSettings
from tests.support.serving import cluster
from transport.keys import CurveKeys
from transport.memory import AgentInfo, Region
from transport.reader import NixlReader


@pytest.fixture
def spawned(monkeypatch):
    """The visible GPUs and the spec of each rank that a launcher starts. No process is made."""
    started = []

    def spawn(_, spec, env, **__):
        started.append((env.get("CUDA_VISIBLE_DEVICES"), spec))
        return mock.Mock(pid=0)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(group, "ChildProcess", spawn)
    monkeypatch.setattr(resources, "available_memory", lambda: 2**36)
    return started


def launch_request(slot, role, degree, stage):
    return LaunchRequest(
        slot=slot,
        id=str(slot),
        supervisor="nowhere",
        role=role,
        degree=degree,
        degrees=[degree],
        timeout_s=10,
        stage=stage,
        handoff=Config().handoff,
        logs=Config().cluster.logs,
    )


def launch_here(roles, degree=1):
    async def start_all():
        config = Config(ClusterSettings(tensor_parallel_size=degree))
        with closing(LocalLauncher(config, Path())) as launcher:
            launcher.assign_slots(dict(enumerate(roles)))
            for slot, role in enumerate(roles):
                await launcher.start(launch_request(slot, role, degree, config.stage))

    asyncio.run(start_all())


def launch_on_ray_node(monkeypatch, folder, gpu_ids, device="auto"):
    """Run the actor here, as if Ray had given it these GPUs."""
    ray = mock.Mock(get_gpu_ids=lambda: gpu_ids, util=mock.Mock(get_node_ip_address=str))
    monkeypatch.setattr(ray_actor, "ray", ray)
    monkeypatch.setattr(ray_actor, "_node_resources", lambda: {"CPU": 8, "GPU": 8, "memory": 2**36})
    stage, degree = StageSettings(device=device), len(gpu_ids) or 1
    remote = ray_actor.RemoteSpec(
        launch_request(0, Role.PREFILL, degree, stage),
        CurveKeys.generate(),
        model=str(folder),
        revision=None,
        interface="lo",
        cpus=1,
        threads=1,
        gpu_sharers=int(bool(gpu_ids)),
        ranks=degree,
    )
    answer = asyncio.run(ray_actor.WorkerActor().start(msgspec.json.encode(remote)))
    return msgspec.json.decode(answer, type=ray_actor.StartResult)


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
def test_workers_take_the_visible_gpus_in_turn(
    monkeypatch, spawned, visible, count, workers, expected
):
    monkeypatch.setattr(gpus, "_count", lambda: (count, ""))
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    launch_here([Role.BOTH] * workers)
    on_gpus = [(seen, spec.gpu_sharers) for seen, spec in spawned if spec.stage.device == "cuda"]
    assert on_gpus == expected
    assert gpus.visible("cpu") == []


def test_each_rank_of_a_group_sees_all_its_gpus(monkeypatch, spawned):
    monkeypatch.setattr(gpus, "_count", lambda: (3, ""))
    launch_here([Role.PREFILL, Role.DECODE], degree=2)
    ranks = [(seen, spec.rank, spec.gpu_sharers) for seen, spec in spawned]
    assert ranks == [("0,1", 0, 2), ("0,1", 1, 1), ("2,0", 0, 1), ("2,0", 1, 2)]


def test_under_ray_each_rank_of_a_group_sees_all_its_gpus(monkeypatch, spawned, tiny):
    assert not launch_on_ray_node(monkeypatch, tiny, gpu_ids=[5, 2]).error
    assert [(seen, spec.rank) for seen, spec in spawned] == [("5,2", 0), ("5,2", 1)]


def test_a_stage_learns_from_either_launcher_whether_it_is_for_prefill(monkeypatch, spawned, tiny):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    launch_here([Role.PREFILL, Role.DECODE, Role.BOTH])
    launch_on_ray_node(monkeypatch, tiny, gpu_ids=[])
    with mock.patch("pd.worker.rank.Stage") as stage, mock.patch("pd.worker.rank.RankReader"):
        for _, spec in spawned:
            Rank(replace(spec, cores=None, stage=replace(spec.stage, kernels="reference")))
    told = [call.kwargs["is_prefill"] for call in stage.call_args_list]
    assert told == [True, False, False, True]


def test_a_rank_touches_only_its_own_gpu_from_every_thread(monkeypatch, spawned):
    """CUDA's current device belongs to a thread, and is 0 until that thread sets it."""
    monkeypatch.setattr(gpus, "_count", lambda: (2, ""))
    launch_here([Role.BOTH], degree=2)
    current, touched, has_polled = threading.local(), set(), threading.Event()

    def touch(device=None):
        named = [device.index] if device and device.index is not None else []
        touched.update([getattr(current, "index", 0), *named])

    def poll():
        touch()
        has_polled.set()
        threading.Event().wait()  # a transfer thread never ends, so it is left here

    cuda = mock.Mock(
        set_device=lambda device: setattr(current, "index", device.index), synchronize=touch
    )
    cuda.get_device_properties.return_value = mock.Mock(major=9, minor=0)
    pool = mock.MagicMock(is_cuda=True, device=torch.device("cuda", 1))
    pool.flatten.return_value, pool.__len__.return_value = pool, 1
    pool.data_ptr.return_value = pool[0].nbytes = 64
    stage = mock.Mock()
    stage.plan.pages.cut = PageCut(2)
    stage.buffers.transfer_regions = {"pages": pool, "rows": pool}
    agent = mock.Mock(get_new_notifs=poll)
    with (
        mock.patch.dict(os.environ),
        mock.patch("stage.devices.cuda.torch", cuda=cuda, device=torch.device),
        mock.patch("pd.worker.collectives.distributed"),
        mock.patch("torch.zeros", lambda _, device: touch(torch.device(device))),
        mock.patch("pd.worker.collectives.Pipe"),
        mock.patch("pd.worker.rank.Pipe"),
        mock.patch("pd.worker.rank.Stage", lambda *_, **__: touch() or stage),
        mock.patch("pd.worker.rank.gc"),
        mock.patch("nixl.nixl_agent", return_value=agent),
        mock.patch("transport.cuda_ipc.export"),
        mock.patch("transport.thread.wait"),
    ):
        SecondaryRank(replace(spawned[1][1], cores=None))
        assert has_polled.wait(30)
    assert touched == {1}
    registered = [call.args for call in agent.register_memory.call_args_list]
    ids = [(kind, device) for ((_, _, device, _),), kind in registered]
    assert ids == [("VRAM", 1), ("VRAM", 1), ("DRAM", 0)]


def test_float32_is_not_rounded_to_tf32_even_where_the_image_turns_that_on(monkeypatch):
    card = mock.Mock(**{"get_device_properties.return_value": mock.Mock(major=9, minor=0)})
    monkeypatch.setattr(torch, "cuda", card)
    torch.backends.cuda.matmul.allow_tf32 = True
    CudaRuntime()
    assert not torch.backends.cuda.matmul.allow_tf32


def test_real_nixl_reads_between_regions_of_different_device_ids(monkeypatch):
    """NIXL refuses a descriptor whose id is not the one under which its region was registered."""
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    theirs, ours = torch.arange(4), torch.zeros(4, dtype=torch.int64)
    peer, reader = (
        NixlReader(f"on-{device}", {"pages": Region(pool.data_ptr(), 8, 4, device=device)})
        for pool, device in ((theirs, 3), (ours, 1))
    )
    reader.add_peer("on-3", peer.agent_info)
    read = reader.read("on-3", "pages", [3, 2], [0, 1])
    while not read.done:
        peer.poll(), reader.poll()
    assert (read.error, ours.tolist()) == (None, [3, 2, 0, 0])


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


def test_a_worker_sees_only_its_gpus_and_nothing_that_sends_reads_through_the_host():
    environment = {"CUDA_VISIBLE_DEVICES": "2,3", "PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    gpus.GpuShare("3", sharers=1).apply_to(environment)
    ucx = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on", "UCX_CUDA_IPC_CACHE": "n"}
    assert environment == {"CUDA_VISIBLE_DEVICES": "3", **ucx}


OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040)."
FAKE_TORCH = """
import types, warnings
__version__, version = "2.13.0", types.SimpleNamespace(cuda={cuda!r})
cuda = types.SimpleNamespace(is_available=lambda: {warning!r} and warnings.warn({warning!r}))
"""


@pytest.fixture
def broken_host(monkeypatch, tmp_path_factory):
    """Make a host whose torch can use no GPU. `module` is the one that has claimed its card."""
    root = tmp_path_factory.mktemp("root")

    def make(nodes=("nvidia0",), module="nvidia", has_libcuda=True, cuda="13.0", warning=""):
        (card := root / "sys/bus/pci/devices/0000:01:00.0").mkdir(parents=True)
        (card / "vendor").write_text("0x10de\n")
        (card / "class").write_text("0x030200\n")
        if module:
            (root / module).mkdir()
            (card / "driver").symlink_to(root / module)
        (root / "dev").mkdir()
        for node in nodes:
            (root / "dev" / node).touch()
        (root / "torch.py").write_text(FAKE_TORCH.format(cuda=cuda, warning=warning))
        missing = None if has_libcuda else OSError("libcuda.so.1: cannot open shared object file")
        monkeypatch.setattr(gpus, "ctypes", mock.Mock(CDLL=mock.Mock(side_effect=missing)))

    monkeypatch.setattr(gpus, "_ROOT", root)
    monkeypatch.setattr(gpus, "_count", gpus._count.__wrapped__)
    monkeypatch.setenv("PYTHONPATH", str(root))
    monkeypatch.setenv("PYTHONWARNINGS", "ignore")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return make


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        ({"warning": f"{OLD_DRIVER} (Triggered internally at c10)"}, f"says: {OLD_DRIVER});"),
        ({"cuda": None}, "torch 2.13.0 is built without CUDA"),
        ({"has_libcuda": False}, "libcuda.so.1: cannot open shared object file"),
        ({"nodes": (), "module": None}, "sees none"),
        ({"nodes": (), "module": "nouveau"}, "sees none"),
        ({"nodes": ["dxg"], "cuda": None}, "built without CUDA"),
    ],
)
def test_auto_refuses_a_gpu_that_cannot_be_used_and_names_the_cause(broken_host, host, cause):
    broken_host(**host)
    for device in ("auto", "cuda"):
        with pytest.raises(SetupError, match=r"or use --device cpu$") as refusal:
            gpus.visible(device)
        assert cause in str(refusal.value)
    assert gpus.visible("cpu") == []


@pytest.mark.parametrize(
    "host",
    [
        {"nodes": (), "has_libcuda": False},
        {"nodes": ["nvidiactl", "nvidia-uvm"]},
        {"nodes": (), "module": "vfio-pci"},
        {"nodes": (), "module": "nouveau", "has_libcuda": False},
    ],
    ids=["container", "container_with_the_driver", "passed_to_a_guest", "never_had_the_driver"],
)
def test_auto_takes_the_cpu_where_it_was_given_no_gpu(broken_host, host):
    broken_host(**host)
    assert gpus.visible("auto") == []


def test_a_gpu_may_be_hidden_on_purpose_but_not_by_a_wrong_name(broken_host, monkeypatch):
    broken_host()
    for listed in ("", "-1", "NoDevFiles"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
        assert gpus.visible("auto") == []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(SetupError, match="cannot be used with CUDA_VISIBLE_DEVICES=7"):
        gpus.visible("auto")


def test_a_cgroup_withholds_a_gpu_on_purpose_but_a_files_mode_does_not(broken_host):
    broken_host(has_libcuda=False)
    with mock.patch("os.open", side_effect=OSError(errno.EPERM, "")):
        assert gpus.visible("auto") == []
    with mock.patch("os.open", side_effect=OSError(errno.EACCES, "")), pytest.raises(SetupError):
        gpus.visible("auto")


@pytest.mark.parametrize("ray", [None, "local"])
def test_an_unusable_gpu_is_refused_before_the_model_is_looked_for(broken_host, ray):
    broken_host(warning=OLD_DRIVER)
    with pytest.raises(SetupError, match="too old"):
        precompile(Config(ClusterSettings(model="/no/such/folder", ray=ray)), print, print)


def test_a_ray_node_refuses_a_gpu_that_ray_could_not_count(broken_host, monkeypatch, spawned, tiny):
    broken_host(has_libcuda=False)
    assert "libcuda.so.1" in launch_on_ray_node(monkeypatch, tiny, gpu_ids=[]).error
    assert not spawned
    assert not launch_on_ray_node(monkeypatch, tiny, gpu_ids=[], device="cpu").error


def test_a_worker_whose_gpu_cannot_be_used_names_the_cause(monkeypatch):
    """Ray counts GPUs without CUDA, so it gives them out on a node whose driver is too old."""
    monkeypatch.setattr("torch.cuda._lazy_init", mock.Mock(side_effect=RuntimeError(OLD_DRIVER)))
    with pytest.raises(SetupError, match=r"too old .* --device cpu"):
        CudaRuntime()


@pytest.mark.slow
def test_with_a_driver_the_gpus_are_counted_by_torch(monkeypatch):
    monkeypatch.setattr(gpus.ctypes, "CDLL", lambda name: None)
    assert gpus._count.__wrapped__()[0] == torch.cuda.device_count()


@pytest.mark.slow
def test_device_cuda_with_no_gpu_is_one_line_that_names_the_cause(tiny, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [*cluster.SERVE, str(tiny), "--device", "cuda", "--port", "0"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert run.returncode and "Traceback" not in run.stderr
    assert "--device cuda finds no GPU with CUDA_VISIBLE_DEVICES= (that hides" in run.stderr
    with pytest.raises(SetupError, match="finds no GPU"):
        gpus.visible("cuda")


def test_real_nixl_is_told_that_a_pool_is_on_the_gpu_and_refuses_one_that_is_not(monkeypatch):
    class Impostor(torch.Tensor):
        is_cuda = True

    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    buffers = {name: torch.zeros(4, 256).as_subclass(Impostor) for name in ("pages", "rows")}
    with pytest.raises(SetupError, match="cannot register the pages as VRAM"):
        RankReader("alone", buffers, Partition(), PageCut(256))


def test_each_side_of_a_read_is_described_as_the_memory_that_it_is():
    with mock.patch("nixl.nixl_agent") as agent:
        reader = NixlReader("ours", {"pages": Region(0, 8, 4, "DRAM")})
    reader.add_peer("peer", AgentInfo(b"", {"pages": Region(0, 8, 4, "VRAM")}))
    reader.read("peer", "pages", [0], [1])
    described = agent.return_value.get_xfer_descs.call_args_list
    assert [call.args[1] for call in described] == ["DRAM", "VRAM"]
