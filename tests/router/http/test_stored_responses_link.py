"""A router's stored responses, when the supervisor does not read its link."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from router import supervision
from router.errors import ApiError
from router.http import stored_responses
from router.settings import RouterSettings
from transport.link import Link


def test_a_stopped_supervisor_costs_bounded_memory_and_its_queries_get_a_503(monkeypatch, caplog):
    monkeypatch.setattr(stored_responses, "_TIMEOUT_S", 0.01)

    async def scenario(end):
        link = await Link.open(end, supervision.CODEC)
        stored = stored_responses.StoredResponses(link, RouterSettings(max_stored_bytes=2**20))
        parsed = SimpleNamespace(tenant="", items_to_store=[bytes(2**18)])
        for number in range(100):
            stored.add(parsed, {"id": f"resp_{number}", "output": []})
        assert 2**20 < link.unsent_bytes < 2**21 and "resp_99 is not stored" in caplog.text
        with pytest.raises(ApiError, match="did not answer") as caught:
            await stored.get("", "resp_0")
        assert caught.value.status == 503
        link.close()

    ours, theirs = socket.socketpair()
    with theirs:
        asyncio.run(scenario(ours))
