"""A process of the transfer stress test: a real engine and connector, with patterns for a model."""

import os
import random
import re
import zlib
from collections import Counter

import numpy as np
import torch

from pd.handoff.connector import NixlConnector
from stage.api import PAGE_TOKENS, Phase, Request, SamplingParams, Token
from stage.cache.layout import state_row
from stage.engine import Engine
from stage.scheduler.batch import CodaPurpose, PassResult
from stage.scheduler.cost_model import EngineProfile
from stage.scheduler.exits import loop_limits
from stage.scheduler.scheduler import Scheduler
from stage.settings import StageSettings
from transport.channel import wait

PAGES, TOKEN_WORDS, ROW_WORDS, LONGEST = 24, 256, 32, 100


def pattern(prompt, start, stop, words):
    """Words that differ between any two prompts, positions and places."""
    salt = np.uint64(zlib.crc32(repr(prompt).encode()) << 32)
    places = np.arange(start * words, stop * words, dtype=np.uint64)
    return ((places + salt) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64).reshape(-1, words)


class Done(list):
    def done(self):
        return True

    def collect(self):
        return self


class PatternRunner:
    """Prompts write patterns, and the coda compares every byte with them."""

    def __init__(self):
        self.pages = np.zeros((PAGES, PAGE_TOKENS, TOKEN_WORDS), np.int64)
        self.rows = np.zeros((PAGES, ROW_WORDS), np.int64)
        self.verified_bytes = 0

    def submit(self, batch):
        return Done(self._run(each) for each in batch.passes)

    def _run(self, current):
        if current.purpose is None:
            return PassResult()
        is_prompt = current.purpose is CodaPurpose.CHUNK
        for span in current.spans:
            prompt, pages = span.sequence.request.prompt, np.array(span.sequence.page_table)
            start = span.start if is_prompt else 0
            positions = np.arange(start, span.stop)
            places = pages[positions // PAGE_TOKENS], positions % PAGE_TOKENS
            kv = pattern(prompt, start, span.stop, TOKEN_WORDS)
            row, state = (
                state_row(pages, len(prompt)),
                ~pattern(prompt, 0, span.stop, ROW_WORDS)[-1],
            )
            if is_prompt:
                self.pages[places], self.rows[row] = kv, state
            else:
                assert np.array_equal(self.pages[places], kv), "wrong KV"
                assert np.array_equal(self.rows[row], state), "wrong hidden state"
                self.verified_bytes += kv.nbytes + state.nbytes
        return PassResult(tokens=[[] if is_prompt else [Token(0, 1, 0.0)] for _ in current.spans])


class Peer:
    """It exports to whoever asks, and keeps importing from every source that it has met."""

    def __init__(self, name, address, settings, seed):
        self.runner = PatternRunner()
        buffers = {name: torch.from_numpy(getattr(self.runner, name)) for name in ("pages", "rows")}
        self.connector = NixlConnector(name, address, buffers, settings)
        stage = StageSettings(max_num_batched_tokens=40)
        self.scheduler = Scheduler(stage, EngineProfile(PAGES, loops=1), swapper=None)
        limits = loop_limits(stage, loops=1, has_gate=False)
        self.engine = Engine(self.scheduler, self.runner, self.connector, LONGEST + 1, limits)
        self.random, self.seen, self.sources = random.Random(seed), Counter(), set()
        self.doomed = {}  # requests to abort, by the status in which to do it

    def step(self):
        assert self.connector.fatal_error is None
        rng, running = self.random, self.engine.requests
        while self.sources and len(running) < 12:
            prompt = tuple(rng.randrange(1000) for _ in range(rng.randint(1, LONGEST)))
            source = rng.choice(sorted(self.sources))
            name = f"{source} {rng.random()}"
            self.engine.add(Request(name, prompt, SamplingParams(1), 0, Phase.IMPORT, source))
            if rng.random() < 0.3:
                self.doomed[name] = rng.choice(["WAITING", "RECEIVING"])
        for output in self.engine.step():
            self.seen[re.sub(r"p\d+", "p", output.error) or str(output.finish_reason)] += 1
            if output.token:
                self.seen[f"from {output.request_id.split()[0]}"] += 1
        for name, status in list(self.doomed.items()):
            if name not in running:
                del self.doomed[name]
            elif running[name].status.name == status and rng.random() < 0.3:
                self.engine.abort(name)
                self.seen[f"aborted while {status}"] += 1
        if self.engine.idle:
            wait([], [self.connector.events], 0.005)

    # What the test may ask for.

    def peer_info(self):
        return self.connector.peer_info

    def add_peer(self, source, peer_info):
        self.connector.add_peer(source, peer_info)
        self.sources.add(source)

    def lose(self, peer):
        self.connector.remove_peer(peer)
        self.sources.discard(peer)

    def tally(self):
        """Since the last one."""
        seen, self.seen = self.seen + Counter(bytes=self.runner.verified_bytes), Counter()
        self.runner.verified_bytes = 0
        return seen

    def drain(self):
        self.sources.clear()
        while self.engine.requests or self.engine.leases:
            self.step()
        return self.scheduler.kv_cache.pool.num_used + self.scheduler.kv_cache.slots.num_used


def main(pipe, *arguments):
    os.environ["UCX_NET_DEVICES"] = "lo"
    peer = Peer(*arguments)
    while True:
        while pipe.poll():
            method, *given = pipe.recv()
            pipe.send(getattr(peer, method)(*given))
        peer.step()
