"""A worker of the transfer stress test: a real engine and connector, with patterns for a model."""

import ctypes
import multiprocessing
import os
import random
import re
import signal
import time
import zlib
from collections import Counter
from unittest.mock import patch

import numpy as np
import torch

from pd.handoff.connector import NixlConnector
from pd.handoff.group_reader import CODEC, GroupReader, SecondaryReader
from pd.handoff.rank_reader import RankReader
from stage.api import PAGE_TOKENS, Phase, Request, SamplingParams, Token
from stage.collectives import Partition
from stage.engine import Engine
from stage.scheduler.batch import CodaPurpose, PassResult
from stage.scheduler.exits import loop_limits
from stage.scheduler.profile import EngineProfile
from stage.scheduler.scheduler import Scheduler
from stage.scheduler.sequence import Wait
from stage.settings import StageSettings
from transport.channel import wait
from transport.pipe import Pipe, create_pipe

PAGES, HEADS, TOKEN_WORDS, ROW_WORDS, LONGEST = 24, 2, 256, 32, 100
STATUSES = {Wait.OFFER: "WAITING", Wait.ADMISSION: "WAITING", Wait.READS: "RECEIVING"}
EXPIRED = "p ended the hand-off: the lease expired"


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


class Memory:
    """One rank's heads. Prompts write patterns, and the coda compares every byte with them."""

    def __init__(self, name, partition):
        self._heads = partition.of(HEADS)
        self.pages = np.zeros(
            (PAGES, len(self._heads), PAGE_TOKENS, TOKEN_WORDS // HEADS), np.int64
        )
        self.rows = np.zeros((PAGES, ROW_WORDS), np.int64)
        buffers = {"pages": torch.from_numpy(self.pages), "rows": torch.from_numpy(self.rows)}
        self.reader = RankReader(name, buffers, partition, HEADS)

    def run(self, is_prompt, spans):
        """Return the bytes that were compared."""
        compared = 0
        for prompt, pages, start, stop in spans:
            positions = np.arange(start, stop)
            places = np.array(pages)[positions // PAGE_TOKENS], slice(None), positions % PAGE_TOKENS
            kv = pattern(prompt, start, stop, TOKEN_WORDS).reshape(len(positions), HEADS, -1)
            kv, row = kv[:, self._heads], pages[(len(prompt) - 1) // PAGE_TOKENS]
            state = ~pattern(prompt, 0, stop, ROW_WORDS)[-1]
            if is_prompt:
                self.pages[places], self.rows[row] = kv, state
            else:
                assert np.array_equal(self.pages[places], kv), "wrong KV"
                assert np.array_equal(self.rows[row], state), "wrong hidden state"
                compared += kv.nbytes + state.nbytes
        return compared


def follow(name, partition, calls, reads):
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # when its parent dies
    memory = Memory(name, partition)
    thread = SecondaryReader(memory.reader, Pipe(reads, CODEC)).thread
    while True:
        match calls.recv():
            case float(late_s):
                thread.call(time.sleep, late_s)
            case work:
                calls.send(memory.run(*work))


class PatternRunner:
    """It forks the other ranks, and waits for each of them in every pass."""

    def __init__(self, name, degree):
        self.pids, self.calls, pipes = [os.getpid()], [], []
        for rank in range(1, degree):
            calls, reads = multiprocessing.Pipe(), create_pipe()
            if not (pid := os.fork()):
                follow(name, Partition(rank, degree), calls[1], reads[1])
            calls[1].close()
            self.pids.append(pid)
            self.calls.append(calls[0])
            pipes.append(Pipe(reads[0], CODEC))
        self._memory, self.verified_bytes = Memory(name, Partition(0, degree)), 0
        self.reader = GroupReader(self._memory.reader, pipes)

    def submit(self, batch):
        return Done(self._run(each) for each in batch.passes)

    def _run(self, current):
        if current.purpose is None:
            return PassResult()
        is_prompt = current.purpose is CodaPurpose.CHUNK
        spans = [
            (
                span.sequence.request.prompt,
                span.sequence.page_tables.pages,
                span.start * is_prompt,
                span.stop,
            )
            for span in current.spans
        ]
        for secondary in self.calls:
            secondary.send((is_prompt, spans))
        self.verified_bytes += self._memory.run(is_prompt, spans)
        self.verified_bytes += sum(secondary.recv() for secondary in self.calls)
        return PassResult(tokens=[[] if is_prompt else [Token(0, 1, 0.0)] for _ in current.spans])


class Peer:
    """It exports to whoever asks, and keeps importing from every source that it has met."""

    def __init__(self, name, address, settings, seed, degree):
        self.runner = PatternRunner(name, degree)
        self.connector = NixlConnector(name, address, self.runner.reader, settings)
        stage = StageSettings(max_num_batched_tokens=40)
        profile = EngineProfile(PAGES, LONGEST + 1, loop_limits(stage, loops=1, has_gate=False))
        self.scheduler = Scheduler(stage, profile, copier=None, connector=self.connector)
        self.engine = Engine(self.scheduler, self.runner, self.connector)
        self.random, self.seen, self.sources = random.Random(seed), Counter(), set()
        self.doomed = {}  # requests to abort, by the status in which to do it

    def step(self):
        assert self.connector.fatal_error is None
        rng, running = self.random, self.engine.requests
        while self.sources and len(running) < 12:
            name = self._import_from(rng.choice(sorted(self.sources)))
            if rng.random() < 0.3:
                self.doomed[name] = rng.choice(["WAITING", "RECEIVING"])
        for output in self.engine.step():
            self.seen[re.sub(r"p\d+", "p", output.error) or str(output.finish_reason)] += 1
            if output.token:
                source, tokens, _ = output.request_id.split()
                self.seen.update({f"from {source}": 1, "tokens": int(tokens)})
        for name, status in list(self.doomed.items()):
            if name not in running:
                del self.doomed[name]
            elif STATUSES.get(running[name].blocked_on) == status and rng.random() < 0.3:
                self.engine.abort(name)
                self.seen[f"aborted while {status}"] += 1
        if self.engine.idle:
            wait([self.connector.events], 0.005)

    def _import_from(self, source):
        rng = self.random
        prompt = tuple(rng.randrange(1000) for _ in range(rng.randint(1, LONGEST)))
        name = f"{source} {len(prompt)} {rng.random()}"
        self.engine.add(Request(name, prompt, SamplingParams(1), 0, Phase.IMPORT, source))
        return name

    # What the test may ask for.

    def pids(self):
        return self.runner.pids

    def delay_last_rank(self, seconds):
        """Its reads start late, while those of rank 0 go on."""
        self.runner.calls[-1].send(seconds)

    def let_leases_expire(self):
        """Neither renew nor read until an exporter has ended a lease, and then read too late.

        A stopped importer may give its leases up as it wakes, before it hears that they expired.
        """
        before, importer = self.seen[EXPIRED], self.connector._handler.importer
        with patch.object(importer, "_renew"), patch.object(self.connector, "receive") as put_off:
            while self.seen[EXPIRED] == before:
                self.step()
        for call in put_off.call_args_list:
            self.connector.receive(*call.args)

    def peer_info(self):
        return self.connector.peer_info

    def add_peer(self, source, peer_info):
        self.connector.add_peer(source, peer_info)
        self.sources.add(source)

    def lose(self, peer):
        if peer in self.sources:  # so that the news meets a hand-off, even if all have timed out
            self._import_from(peer)
        self.connector.remove_peer(peer)
        self.sources.discard(peer)

    def tally(self):
        """Since the last one."""
        seen, self.seen = self.seen + Counter(bytes=self.runner.verified_bytes), Counter()
        self.runner.verified_bytes = 0
        return seen

    def drain(self):
        self.sources.clear()
        while self.engine.requests or self.scheduler.leases:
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
