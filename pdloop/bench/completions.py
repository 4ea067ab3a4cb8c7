"""The requests that the benchmark sends."""

import asyncio
import time
from contextlib import aclosing

import msgspec

from pdloop.bench.result import Failure
from pdloop.bench.stream import StreamedReply
from pdloop.bench.workload import WorkloadRequest
from pdloop.client.http import HttpClient, RequestError
from stage.api import SetupError

_MODELS_TIMEOUT_S = 30


def encode(request: WorkloadRequest, model: str) -> bytes:
    body = {"model": model, "prompt": request.prompt.tolist(), "max_tokens": request.output_len}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    if request.turn:
        body["return_token_ids"] = True
    return msgspec.json.encode(body | {"temperature": 0, "ignore_eos": True} | streamed)


async def first_model(client: HttpClient) -> str:
    url = f"{client.url}/v1/models"
    try:
        body = await asyncio.wait_for(client.fetch("/v1/models"), _MODELS_TIMEOUT_S)
        return msgspec.convert(msgspec.json.decode(body)["data"][0]["id"], str)
    except TimeoutError:
        raise SetupError(f"no answer from {url} in {_MODELS_TIMEOUT_S} s") from None
    except RequestError as error:
        if error.status is None:
            raise SetupError(f"no answer from {url}: {error}") from None
        advice = "--api-key" if error.status in (401, 403) else "the URL, or give --model"
        raise SetupError(f"{url} answered {error.cause} ({error}); check {advice}") from None
    except (msgspec.DecodeError, UnicodeError, LookupError, TypeError):
        raise SetupError(f"{url} lists no model; check the URL, or give --model") from None


async def complete(client: HttpClient, body: bytes, stream: StreamedReply) -> Failure | None:
    try:
        async with aclosing(client.events("/v1/completions", body)) as events:
            async for data in events:
                stream.add_event(data, time.perf_counter())
        stream.check_finished()
    except RequestError as error:
        return Failure(error.cause, str(error)[:300])
    return None
