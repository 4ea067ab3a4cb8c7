"""A cluster as a Python object."""

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, Unpack, cast
from urllib.parse import urlencode

from pdloop.api import requests
from pdloop.api.batch import RequestBatch
from pdloop.api.params import SamplingParams
from pdloop.api.process import ServerProcess
from pdloop.api.requests import Chat, ChatOptions, HttpRequest, Params, Prompt
from pdloop.api.results import RequestOutput, read_result
from pdloop.client.blocking import BlockingClient
from pdloop.client.http import max_open_requests

_Given = TypeVar("_Given")


class Cluster:
    """A router and its workers in child processes. The constructor returns once they are warm.

    `settings` are the keys of a config file, such as `prefill=2` or `stage={"max_loops": 3}`. A bad
    one raises `ValueError`. The cluster runs until `close`, or until this process ends.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        server = ServerProcess({"model": model, "port": 0} | settings)
        self.url, self._admin_key = server.url, server.admin_key
        self._client = client = BlockingClient(server.url, server.api_key, server.certificate)
        self._close = weakref.finalize(self, _stop, client, server, os.getpid())
        running = client.request("/cluster")
        slots = running["settings"]["max_num_seqs"] * len(running["workers"])
        self._window = max_open_requests(slots)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: Params = None,
        *,
        sampling_params: Params = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Return a result for each prompt, in order. `params` is one for all, or one for each.

        Every prompt is checked before any runs, and a bad one raises `ValueError`. Here and below,
        `sampling_params` is vLLM's name for `params`.
        """
        params = _either(params, sampling_params)
        return self._run(requests.from_prompts(prompts, params), use_tqdm)

    def chat(
        self,
        messages: Chat | Iterable[Chat],
        params: Params = None,
        *,
        sampling_params: Params = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Return a result for each list of messages, as `generate` does for prompts."""
        params = _either(params, sampling_params)
        chats = requests.from_chats(messages, params, options, chat_template_kwargs)
        return self._run(chats, use_tqdm)

    def stream(
        self,
        prompt: Prompt | Chat,
        params: SamplingParams | None = None,
        *,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Iterator[RequestOutput]:
        """Yield what each token adds to the reply. Dropping the iterator aborts the request."""
        params = _either(params, sampling_params)
        if requests.is_chat(prompt):
            (request,) = requests.from_chats([cast(Chat, prompt)], params, options)
        elif options:
            raise ValueError(f"{', '.join(options)} can only go with a chat, not with a prompt")
        else:
            listed = requests.from_prompts(cast(Prompt, prompt), params)
            if len(listed) != 1:
                raise ValueError(f"stream takes one prompt, not {len(listed)}")
            (request,) = listed
        RequestBatch(self._client, [request], show_progress=False).check()
        return self._stream(request)

    def load_lora_adapter(
        self, name: str, path: str | os.PathLike[str], *, load_inplace: bool = False
    ) -> None:
        """Serve an adapter from a folder or the hub. `SamplingParams(model=name)` chooses it."""
        body = {"lora_name": name, "lora_path": _located(path), "load_inplace": load_inplace}
        self._change("/v1/load_lora_adapter", body)

    def unload_lora_adapter(self, name: str) -> None:
        self._change("/v1/unload_lora_adapter", {"lora_name": name})

    def update_weights_from_disk(
        self, model_path: str | os.PathLike[str], weight_version: str | None = None
    ) -> str:
        """Serve other weights of the same model, and return their version's name.

        Running requests end first. Bad files raise `ValueError`, and change nothing.
        """
        body = {"model_path": _located(model_path), "weight_version": weight_version}
        return str(self._change("/update_weights_from_disk", body)["weight_version"])

    def pause(self, mode: Literal["wait", "abort", "keep"] = "abort") -> None:
        """Make requests wait until `resume`. The mode says what becomes of those that run."""
        self._change(f"/pause?{urlencode({'mode': mode})}", {})

    def resume(self) -> None:
        self._change("/resume", {})

    def is_paused(self) -> bool:
        return bool(self._client.request("/is_paused")["is_paused"])

    def _change(self, path: str, body: Mapping[str, Any]) -> Any:
        return self._client.request(path, body, self._admin_key)

    def _run(self, listed: list[HttpRequest], show_progress: bool) -> list[RequestOutput]:
        batch = RequestBatch(self._client, listed, show_progress)
        batch.check()
        return batch.run(self._window)

    def _stream(self, request: HttpRequest) -> Iterator[RequestOutput]:
        tokens: list[int] = []
        with closing(self._client.events(request.path, request.body)) as events:
            for event in events:
                tokens = event.get("prompt_token_ids", tokens)
                yield read_result(request.text, tokens, event)


def _either(params: _Given | None, sampling_params: _Given | None) -> _Given | None:
    if params is not None and sampling_params is not None:
        raise TypeError("params and sampling_params are one argument; give only one")
    return sampling_params if params is None else params


def _located(path: str | os.PathLike[str]) -> str:
    """Return a hub id as it is, and a folder as the server finds it from any working directory."""
    return str(Path(path).absolute()) if Path(path).exists() else os.fspath(path)


def _stop(client: BlockingClient, server: ServerProcess, owner: int) -> None:
    if os.getpid() == owner:  # a forked process has the objects, but not the thread or the child
        try:
            client.close()
        finally:
            server.stop()
