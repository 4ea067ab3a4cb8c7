"""Calls over a link, whose other end is a pipe that the test writes by hand."""

import asyncio
import socket

from transport.codec import Codec
from transport.link import Link
from transport.pipe import Pipe
from transport.rpc import RpcReply, RpcRequest


class Ask(RpcRequest):
    word: str


class Tell(RpcReply):
    word: str


CODEC = Codec(1, Ask, Tell)


def play(scenario):
    async def shout(request):
        return Tell(request.word.upper())

    async def main():
        ours, theirs = socket.socketpair()
        link, pipe = await Link.open(ours, CODEC), Pipe(theirs.detach(), CODEC)
        serving = asyncio.create_task(link.serve(None, shout))
        await asyncio.wait_for(scenario(link, pipe), 30)
        link.close()
        await serving

    asyncio.run(main())


async def take(pipe):
    return await asyncio.to_thread(next, pipe.receive(30))


def test_replies_reach_their_calls_in_any_order_and_a_late_one_reaches_none():
    @play
    async def _(link, pipe):
        assert await link.call(Ask("late"), timeout_s=0) is None
        calls = asyncio.gather(link.call(Ask("first")), link.call(Ask("second")))
        late, first, second = [await take(pipe) for _ in range(3)]
        for request in (late, second, second, first):
            pipe.send(Tell(request.word).to(request))
        assert [reply.word for reply in await calls] == ["first", "second"]


def test_a_reply_has_the_id_of_its_request_however_long_both_are():
    @play
    async def _(_, pipe):
        await asyncio.to_thread(pipe.send, Ask("a" * 2**20, call_id=7))
        assert await take(pipe) == Tell("A" * 2**20, call_id=7)


def test_calls_end_with_their_link():
    @play
    async def _(link, pipe):
        call = asyncio.create_task(link.call(Ask("before")))
        await take(pipe)
        link.close()
        assert (await call, await link.call(Ask("after"))) == (None, None)
