"""A dead worker's pool makes room for its replacement.

The readers and the sizing are real. The driver and UCX are models, which follow the documentation
of `cuIpcOpenMemHandle` and the cache of UCX 1.23.
"""

from collections import Counter
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import pytest

from pd.config import ClusterSettings
from pd.host.gpus import GpuShare
from stage.api import PAGE_TOKENS, SetupError
from stage.cache.sizing import GpuMemory, MemoryNeeds, fit_gpu
from stage.settings import StageSettings
from transport import cuda_ipc
from transport.memory import Region
from transport.reader import NixlReader

GIB = 2**30
TOTAL, PEAK = 80 * GIB, 4 * GIB
OURO = MemoryNeeds(weights=3 * GIB, narrow_weights=0, page=12 * 2**20, row=2**13)
INVALID_VALUE, PEER_ACCESS_UNSUPPORTED = 1, 217


@dataclass
class Worker:
    name: str
    gpu: int
    pool: Region
    reader: NixlReader = None
    is_alive: bool = True


class Host:
    """A pool is allocated while its owner lives or any process has it open."""

    def __init__(self):
        self.workers, self.environment = {}, {}  # workers are keyed by the address of their pool
        self.opens = Counter()  # by (process, address)
        self.mapped = 0  # the opens that found no mapping, which are the slow ones
        self.process = None  # the one that is calling the driver
        self.read_state = "DONE"

    def cuMemGetAddressRange_v2(self, base, _, address):
        base.contents.value = address.value
        return 0

    def cuIpcGetMemHandle(self, handle, base):
        handle.contents.reserved[:8] = base.value.to_bytes(8)
        return 0

    def cuIpcOpenMemHandle_v2(self, address, handle, _):
        address.contents.value = int.from_bytes(bytes(handle)[:8])
        return self._open(address.contents.value)

    def cuIpcCloseMemHandle(self, address):
        assert self.opens[self.process, address.value] > 0
        self.opens[self.process, address.value] -= 1

    def _open(self, address):
        if not self.workers[address].is_alive:
            return INVALID_VALUE
        self.mapped += not self.opens[self.process, address]
        self.opens[self.process, address] += 1
        return 0

    def agent(self, *_):
        """Return a NIXL agent. Its UCX opens a pool for each read, or with the cache, for ever."""

        def transfer(handle):
            self._open(handle.address)
            if self.environment.get("UCX_CUDA_IPC_CACHE") == "n":
                handle.release = lambda: self.cuIpcCloseMemHandle(
                    SimpleNamespace(value=handle.address)
                )
            return self.read_state

        return mock.Mock(
            get_xfer_descs=lambda rows, _: int(rows[0, 0]),
            initialize_xfer=lambda _, __, remote, ___: mock.Mock(address=remote),
            transfer=transfer,
            check_xfer_state=lambda _: self.read_state,
        )

    def used(self, gpu):
        is_open = {address for (_, address), count in self.opens.items() if count}
        return sum(
            worker.is_alive * PEAK + (worker.is_alive or at in is_open) * OURO.page * pool.blocks
            for at, worker in self.workers.items()
            if (pool := worker.pool) and worker.gpu == gpu
        )

    def start(self, gpu, sharers=1):
        GpuShare(str(gpu), sharers).apply_to(self.environment)
        memory = GpuMemory(TOTAL, TOTAL - self.used(gpu), sharers, PEAK)
        tokens = fit_gpu(StageSettings(device="cuda"), OURO, memory, host=0).kv_tokens
        pool = Region((1 + len(self.workers)) << 40, OURO.page, tokens // PAGE_TOKENS, "VRAM")
        worker = self.workers[pool.address] = Worker(f"worker-{len(self.workers)}", gpu, pool)
        worker.reader = NixlReader(worker.name, {"pages": pool})
        return worker

    def read(self, reader, peer, agent_info=None):
        self.process = reader.name
        reader.reader.add_peer(peer.name, agent_info or peer.reader.agent_info)
        return reader.reader.read(peer.name, "pages", [0], [0])

    def kill(self, dead):
        dead.is_alive = False
        self.opens = Counter({key: n for key, n in self.opens.items() if key[0] != dead.name})
        for worker in self.workers.values():
            if worker.is_alive:
                worker.reader.remove_peer(dead.name)
                self.poll(worker)

    def poll(self, worker):
        self.process = worker.name
        worker.reader.poll()


@pytest.fixture
def host(monkeypatch):
    host = Host()
    monkeypatch.setattr(cuda_ipc, "_driver", lambda: host)
    monkeypatch.setattr("nixl.nixl_agent", host.agent)
    return host


@pytest.mark.parametrize("decode_gpus", [[1], [1, 2, 3], [0], [0, 0, 1]])
def test_at_default_sizes_each_replacement_gets_the_whole_pool(host, decode_gpus):
    sharers = Counter([0, *decode_gpus])
    decoders = [host.start(gpu, sharers[gpu]) for gpu in decode_gpus]
    for _ in range(2 * ClusterSettings().max_restarts):
        prefill = host.start(0, sharers[0])
        room = 0.9 * TOTAL / sharers[0] - PEAK - GIB
        assert prefill.pool.blocks * OURO.page == pytest.approx(room, rel=0.01)
        assert not any(host.read(decode, prefill).error for decode in decoders)
        host.kill(prefill)


def test_workers_that_were_scaled_away_leave_their_gpus_to_new_ones(host):
    """Scaling changes roles too, so any worker may have read from any other."""
    first, second, staying = (host.start(gpu) for gpu in range(3))
    for reader, peer in [(staying, first), (staying, second), (second, first), (first, staying)]:
        host.read(reader, peer)
    host.kill(first)
    host.kill(second)
    assert host.start(0).pool.blocks == host.start(1).pool.blocks == staying.pool.blocks


def test_with_the_cache_of_ucx_a_replacement_would_not_fit(host):
    host.environment["UCX_CUDA_IPC_CACHE"] = "y"
    prefill, decode = host.start(0), host.start(1)
    host.read(decode, prefill)
    host.kill(prefill)
    with pytest.raises(SetupError, match="other processes leave 13"):
        host.start(0)


def test_a_pool_is_mapped_once_for_all_reads(host):
    prefill, decode = host.start(0), host.start(1)
    for _ in range(5):
        assert host.read(decode, prefill).done
        host.poll(decode)
    assert host.mapped == 1


def test_a_dead_pool_is_freed_when_the_last_read_from_it_ends(host):
    prefill, decode = host.start(0), host.start(1)
    host.read_state = "PROC"
    host.read(decode, prefill)
    host.kill(prefill)
    assert host.used(0)
    host.read_state = "ERR"
    host.poll(decode)
    assert not host.used(0)


def test_a_handle_from_another_host_is_never_opened(host):
    prefill, decode = host.start(0), host.start(1)
    (handle,) = (agent_info := prefill.reader.agent_info).ipc_handles
    host.read(decode, prefill, replace(agent_info, ipc_handles=(replace(handle, host="other"),)))
    assert not host.opens.total()


def test_a_pool_that_cannot_be_mapped_is_still_read_with_a_warning(host, caplog):
    prefill, decode = host.start(0), host.start(1)
    host.cuIpcOpenMemHandle_v2 = lambda *_: PEER_ACCESS_UNSUPPORTED
    assert not host.read(decode, prefill).error
    assert "cannot map the GPU memory of worker-0 (CUDA error 217)" in caplog.text
    host.kill(prefill)
