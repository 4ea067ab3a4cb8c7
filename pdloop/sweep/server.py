"""What a sweep asks of the server."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from pdloop.client.blocking import BlockingClient
from pdloop.sweep.result import Setting
from stage.api import SetupError


class Score(NamedTuple):
    logprob: float
    likeliest: str  # the token that the model would have chosen
    depth: int


class Server:
    def __init__(self, client: BlockingClient) -> None:
        self._client = client
        card = self._call("the list of models", "/v1/models")["data"][0]
        self.model: str = card["id"]
        if "loops" not in card:
            raise SetupError(
                f"the server of {self.model} is not pdloop, or is older than this client"
            )
        self.loops: int = card["loops"]
        self.has_gate: bool = card["has_exit_gate"]
        self.max_model_len: int = card["max_model_len"]
        settings = self._call("the settings", "/cluster")["settings"]
        self.exit_mode: str = settings["stage"]["exit_mode"]
        if self.loops == 1:
            raise SetupError(f"a sweep needs a looped model, and {self.model} has only one loop")
        if self.exit_mode == "trace":
            raise SetupError("a sweep cannot choose depths under stage.exit_mode trace")

    def tokenize(self, place: str, fields: Mapping[str, Any]) -> list[int]:
        return list(self._call(place, "/tokenize", fields)["tokens"])

    def check_ids(self, place: str, tokens: list[int]) -> None:
        for token in {min(tokens), max(tokens)} if tokens else ():
            self._call(place, "/internal/generate/check", {"prompt": [token]})

    def score(self, place: str, tokens: list[int], first: int, setting: Setting) -> list[Score]:
        """Score the tokens from `first` on, as if they had been generated under the setting."""
        body = {"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 1, "exit_from": first}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        (choice,) = self._call(place, "/v1/completions", body | setting._asdict())["choices"]
        logprobs = choice["logprobs"]
        columns = logprobs["token_logprobs"], logprobs["top_logprobs"], choice["prompt_exit_depths"]
        rows = list(zip(*columns, strict=True))[first:]
        return [Score(logprob, max(top, key=top.get), depth) for logprob, top, depth in rows]

    def time_streams(
        self, prompts: list[list[int]], length: int, seed: int, setting: Setting
    ) -> float:
        """Return the tokens a second of streams that run side by side, once all have begun."""
        body = {"prompt": prompts, "max_tokens": length, "ignore_eos": True, "seed": seed}
        begun, began, tokens = set[int](), 0.0, 0
        with _blaming("timing the streams"):
            for event in self._client.events("/v1/completions", body | setting._asdict()):
                now = time.perf_counter()
                if len(begun) < len(prompts):
                    (choice,), began = event["choices"], now
                    begun.add(choice["index"])
                    if choice["finish_reason"]:
                        raise ValueError(
                            "one ended before all had begun; lower --streams, or raise --output-len"
                        )
                else:
                    tokens += 1
        return tokens / (now - began)

    def _call(self, place: str, path: str, body: Mapping[str, Any] | None = None) -> Any:
        with _blaming(place):
            return self._client.request(path, body)


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        raise SetupError(f"{place}: {error}") from None
