"""An OpenAI-style server on loopback whose replies a test scripts."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

from aiohttp import web


def event(text="a", finish=None, **fields):
    return sse({"choices": [{"text": text, "finish_reason": finish}], **fields})


def usage(tokens, **fields):
    return sse({"choices": [], "usage": {"completion_tokens": tokens, **fields}})


def sse(data):
    return f"data: {json.dumps(data)}\n\n".encode()


async def send(request, *events):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await response.write(b"".join(events))
    return response


async def healthy(request, body, _number=None):
    tokens = body["max_tokens"]
    last = event(finish="length"), usage(tokens), b"data: [DONE]\n\n"
    return await send(request, *[event()] * (tokens - 1), *last)


@contextmanager
def fake_server(reply=healthy, key=None):
    """`reply` gets each request, its body and how many came before it."""
    seen = SimpleNamespace(bodies=[])

    async def models(request):
        if key and request.headers.get("Authorization") != f"Bearer {key}":
            return web.json_response({"error": {"message": "wrong key"}}, status=401)
        return web.json_response({"data": [{"id": "first"}, {"id": "second"}]})

    async def completions(request):
        seen.bodies.append(body := await request.json())
        return await reply(request, body, len(seen.bodies) - 1)

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", completions)])
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
    loop, listener = asyncio.new_event_loop(), socket.create_server(("127.0.0.1", 0))
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, listener, backlog=512).start())
    seen.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield seen
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()
