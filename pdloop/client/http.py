"""HTTP to an OpenAI-style server."""

import time

import aiohttp
import msgspec

from pdloop.bench.result import Failure
from pdloop.bench.stream import Stream, StreamError, error_message
from pdloop.bench.workload import Request
from pdloop.client.address import clean_key
from stage.api import SetupError

_MODELS_TIMEOUT_S = 30


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


def encode(request: Request, model: str) -> bytes:
    return msgspec.json.encode(
        {
            "model": model,
            "prompt": request.prompt.tolist(),
            "max_tokens": request.output_len,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    )


class Client:
    def __init__(self, url: str, api_key: str | None, timeout_s: float) -> None:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if key := clean_key(api_key):
            headers["Authorization"] = f"Bearer {key}"
        self._url = url
        self._timeout_s = timeout_s
        self._session = aiohttp.ClientSession(
            # A kept connection that the server closes just as it is reused would look like a
            # failed request.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=timeout_s, ceil_threshold=float("inf")),
            headers=headers,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def first_model(self) -> str:
        url = f"{self._url}/v1/models"
        timeout = aiohttp.ClientTimeout(total=_MODELS_TIMEOUT_S)
        try:
            async with self._session.get(url, timeout=timeout) as response:
                body = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise SetupError(f"no answer from {url}: {_describe(error)}") from None
        if response.status != 200:
            cure = "--api-key" if response.status in (401, 403) else "the URL, or give --model"
            raise SetupError(
                f"{url} answered HTTP {response.status} ({error_message(body)}); check {cure}"
            )
        try:
            return msgspec.json.decode(body, type=_Models).data[0].id
        except (msgspec.DecodeError, UnicodeError, IndexError):
            raise SetupError(f"{url} lists no model; check the URL, or give --model") from None

    async def complete(self, body: bytes, stream: Stream) -> Failure | None:
        url = f"{self._url}/v1/completions"
        try:
            async with self._session.post(url, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    return Failure(f"HTTP {response.status}", error_message(await response.read()))
                async for data in response.content.iter_any():
                    stream.feed(data, time.perf_counter())
            stream.close(time.perf_counter())
        except StreamError as error:
            return error.failure
        except TimeoutError:
            return Failure("timeout", f"not finished after {self._timeout_s:g} s")
        except aiohttp.ClientConnectorError as error:
            return Failure("no connection", _describe(error))
        except (aiohttp.ClientError, OSError) as error:
            return Failure("broken stream", _describe(error))
        return None


def _describe(error: Exception) -> str:
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    return " ".join(str(cause).split()) or type(cause).__name__
