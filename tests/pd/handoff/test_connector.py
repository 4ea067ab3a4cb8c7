"""The real connector, with a peer that never answers a read."""

import threading

import torch

from pd.handoff.connector import NixlConnector
from pd.handoff.group_reader import GroupReader
from pd.handoff.rank_reader import RankReader
from pd.handoff.settings import HandoffSettings
from stage.api import Phase, PrefillStats, Request, SamplingParams
from stage.collectives import PageCut, Partition
from stage.connector import Failed, Offered, Released, Requested
from tests.support.serving.cluster import until
from transport.reader import NixlRead, NixlReader


def test_a_worker_is_unfit_once_endless_reads_hold_too_much_of_its_pool(tmp_path, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setattr(NixlReader, "read", lambda self, peer, region, *_: NixlRead(peer))
    buffers = {"pages": torch.zeros(4, 8), "rows": torch.zeros(4, 8)}
    settings = HandoffSettings(read_timeout_s=0.01, max_quarantine=0.5)
    prefill, decode = (
        NixlConnector(
            n,
            f"ipc://{tmp_path}/{n}",
            GroupReader(RankReader(n, buffers, Partition(), PageCut(8))),
            settings,
        )
        for n in "pd"
    )
    decode.add_peer("p", prefill.peer_info)

    def next_event(connector, kind):
        (event,) = (e for e in until(connector.poll) if not isinstance(e, Released))
        assert isinstance(event, kind)
        return event

    def stall(pages):
        request = Request("r", (1,) * 16 * len(pages), SamplingParams(), 0, Phase.IMPORT, "p")
        lease = decode.open(request, len(pages), 0)
        prefill.commit(next_event(prefill, Requested).lease, pages, 0, PrefillStats())
        next_event(decode, Offered)
        decode.receive(lease, pages, 0)
        next_event(decode, Failed)
        assert until(prefill.poll) == [Released(lease)]

    stall([0, 1])
    assert until(lambda: decode.quarantined_pages) == 2
    assert decode.fatal_error is None
    stall([2])
    assert "3 of its pages are quarantined" in until(lambda: decode.fatal_error)
    for connector in (prefill, decode):  # Python aborts if it exits during a call into NIXL
        connector.thread.call(threading.Event().wait)
