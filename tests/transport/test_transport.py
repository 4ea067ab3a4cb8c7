import asyncio
from dataclasses import dataclass
from unittest.mock import Mock

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.serving.cluster import until
from transport.channel import AsyncChannel, Channel
from transport.codec import Codec, Unreadable
from transport.memory import Region, descriptors


@dataclass(frozen=True)
class Note:
    numbers: tuple[int, ...]
    data: bytes = b""


CODEC = Codec(1, Note)


def test_a_message_comes_back_with_its_types():
    note = Note((-(2**63), 2**63 - 1), b"\xff")
    assert CODEC.decode(CODEC.encode(note)) == note


@pytest.mark.parametrize(
    ("wire", "reason"),
    [
        ([2, "Note", {"numbers": []}], "protocol version 2 instead of 1"),
        ([1, "Other", {}], "unknown message 'Other'"),
        ([1, "Note", {"numbers": ["1"]}], "Expected `int`"),
    ],
)
def test_a_message_that_cannot_be_read_says_why(wire, reason):
    assert reason in CODEC.decode(msgspec.msgpack.encode(wire)).reason


@given(st.binary(max_size=30))
def test_stray_bytes_never_raise(data):
    assert isinstance(CODEC.decode(data), Unreadable)


def test_messages_sent_before_the_peer_listens_all_arrive_in_order(tmp_path):
    client, server, received = Channel("client", CODEC), Channel("server", CODEC), []
    client.connect("server", f"ipc://{tmp_path}/s")
    for number in range(5000):
        client.send("server", Note((number,)))
    server.bind(f"ipc://{tmp_path}/s")
    until(lambda: received.extend(server.receive()) or len(received) == 5000)
    assert received == [("client", Note((number,))) for number in range(5000)]
    client.close()
    server.close()


def test_an_async_channel_misses_no_message_while_it_sends(tmp_path):
    async def rally():
        def answer(side):
            def handle(peer, note):
                if note.numbers[0]:
                    channels[side].send(peer, Note((note.numbers[0] - 1,)))
                else:
                    ended.put_nowait(side)

            return handle

        ended = asyncio.Queue()
        channels = {side: AsyncChannel(side, CODEC, answer(side)) for side in "ab"}
        channels["a"].bind(f"ipc://{tmp_path}/s")
        channels["b"].connect("a", f"ipc://{tmp_path}/s")
        for length in (500, 501):
            channels["b"].send("a", Note((length,)))
        sides = [await asyncio.wait_for(ended.get(), 30) for _ in range(2)]
        for channel in channels.values():
            channel.close()
        return sorted(sides)

    assert asyncio.run(rally()) == ["a", "b"]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1))
def test_descriptors_cover_exactly_the_blocks_asked_for(pairs):
    source, target = Region(2**47, 10, 6), Region(5000, 10, 6)
    theirs, ours = zip(*pairs, strict=True)
    sides = descriptors(source, theirs, target, ours)
    for rows, region, blocks in zip(sides, (source, target), (theirs, ours), strict=True):
        covered = [at for start, size, _ in rows.tolist() for at in range(start, start + size, 10)]
        assert covered == [region.address + 10 * block for block in blocks]
    assert sides[0][:, 1].tolist() == sides[1][:, 1].tolist()


def test_blocks_adjacent_on_both_sides_share_a_descriptor():
    remote, _ = descriptors(Region(0, 10, 9), [1, 2, 3, 4], Region(0, 10, 9), [0, 1, 2, 7])
    assert remote.tolist() == [[10, 30, 0], [40, 10, 0]]


def test_a_read_keeps_its_handle_and_its_link_until_it_has_ended(monkeypatch):
    """Even once its peer is given up: releasing the handle would not stop the read."""
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    from transport.reader import NixlReader

    memory = np.zeros(8, np.int64)
    reader = NixlReader("patient", {"blocks": Region(memory.ctypes.data, 8, 8)})
    agent = reader._agent = Mock(**{"transfer.return_value": "PROC"})
    reader.add_peer("gone", reader.agent_info)
    read, handle = reader.read("gone", "blocks", [0], [1]), agent.initialize_xfer.return_value
    reader.remove_peer("gone")
    for state, has_ended in [("PROC", False), ("PROC", False), ("ERR", True)]:
        agent.check_xfer_state.return_value = state
        reader.poll()
        assert read.done == handle.release.called == agent.remove_remote_agent.called == has_ended


def test_a_bad_read_fails_alone_and_the_link_still_works(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    from transport.reader import NixlReader

    theirs, ours = np.arange(8), np.zeros(8, int)
    peer, reader = (
        NixlReader(name, {"data": Region(array.ctypes.data, 8, 8)})
        for name, array in (("peer", theirs), ("reader", ours))
    )

    def read(source, target):
        started = reader.read("peer", "data", source, target)
        until(lambda: reader.poll() or peer.poll() or started.done)
        return started.error

    assert "not a known peer" in read([1], [1])
    reader.add_peer("peer", peer.agent_info)
    assert read([1], [7]) is None
    for outside in (8, -1):
        assert "outside" in read([outside], [0])
    assert read([5, 6, 2], [0, 1, 2]) is None
    assert ours.tolist() == [5, 6, 2, 0, 0, 0, 0, 1]
