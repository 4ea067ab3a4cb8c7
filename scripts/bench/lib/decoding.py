"""Bringing an engine into steady decoding, for the benchmarks of real and of simulated GPUs."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stage.api import Namespace, Request, SamplingParams
from stage.engine import Engine


@contextmanager
def steady(
    engine: Engine,
    streams: int,
    context: int,
    params: SamplingParams,
    seed: int = 0,
    adapters: Sequence[int] = (0,),
) -> Iterator[None]:
    """Start streams of about `context` tokens, and enter once they all decode side by side."""
    rng = random.Random(seed)
    for stream in range(streams):  # of different lengths, so that they reach new pages in turn
        prompt = tuple(rng.choices(range(256), k=max(1, context - stream % 16)))
        namespace = Namespace(adapter=adapters[stream % len(adapters)])
        engine.add(Request(str(stream), prompt, params, namespace=namespace))
    waiting = set(engine.requests)
    while waiting:
        waiting -= {output.request_id for output in engine.step()}
    decode(engine, 2)
    yield
    assert len(engine.requests) == streams, "a stream ended early"
    for name in list(engine.requests):
        engine.abort(name)
    while not engine.idle:
        engine.step()


def decode(engine: Engine, tokens: int) -> None:
    """Step until the streams have made this many tokens each."""
    left = tokens * len(engine.requests)
    while left > 0:
        left -= len(engine.step())
