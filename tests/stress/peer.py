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
from itertools import accumulate
from unittest.mock import patch

import numpy as np
import torch

from pd.handoff.connector import NixlConnector
from pd.handoff.group_reader import CODEC, GroupReader, SecondaryReader
from pd.handoff.messages import Commit
from pd.handoff.rank_reader import RankReader
from stage.api import PAGE_TOKENS, Holder, Phase, Request, SamplingParams, Token
from stage.collectives import PageCut, Partition
from stage.connector import Failed, Loaded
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
OTHER_SIDE = {"p": "d", "d": "p"}
# Prompts begin with part of one of these. A pool is too small to keep them all.
STEMS = [random.Random(seed).choices(range(1000), k=LONGEST) for seed in range(8)]


def pattern(prompt, start, stop, words):
    """Words that differ between any two prefixes, positions and places, as KV does."""
    sums = accumulate(prompt, lambda crc, token: zlib.crc32(token.to_bytes(2), crc), initial=0)
    salts = np.array(list(sums)[start + 1 : stop + 1], np.uint64)[:, None] << np.uint64(32)
    places = np.arange(start * words, stop * words, dtype=np.uint64).reshape(-1, words)
    return ((places + salts) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)


def by_side(text):
    """Leave only the side of each peer's name."""
    return re.sub(r"\b([pd])\d+", r"\1", text)


def loading(side, outcome):
    """How a load by a peer of this side is tallied. `{}` in the outcome is the lender's side."""
    return f"{side} loading: {outcome.format(OTHER_SIDE[side])}"


class Done(list):
    def done(self):
        return True

    def collect(self):
        return self


class Memory:
    """One rank's heads. A chunk writes patterns. It and the coda compare all the KV before them."""

    def __init__(self, name, partition):
        self._heads = partition.of(HEADS)
        self.pages = np.zeros(
            (PAGES, len(self._heads), PAGE_TOKENS, TOKEN_WORDS // HEADS), np.int64
        )
        self.rows = np.zeros((PAGES, ROW_WORDS), np.int64)
        buffers = {"pages": torch.from_numpy(self.pages), "rows": torch.from_numpy(self.rows)}
        self.reader = RankReader(name, buffers, partition, PageCut(HEADS))

    def run(self, is_prompt, spans):
        """Return the bytes that were compared."""
        compared = 0
        for prompt, pages, start, stop in spans:
            positions, known = np.arange(stop), start if is_prompt else stop
            own, offsets = np.array(pages)[positions // PAGE_TOKENS], positions % PAGE_TOKENS
            kv = pattern(prompt, 0, stop, TOKEN_WORDS).reshape(stop, HEADS, -1)[:, self._heads]
            assert np.array_equal(self.pages[own[:known], :, offsets[:known]], kv[:known]), (
                "wrong KV"
            )
            self.pages[own[known:], :, offsets[known:]] = kv[known:]
            compared += kv[:known].nbytes
            row = pages[(len(prompt) - 1) // PAGE_TOKENS]
            (state,) = ~pattern(prompt, stop - 1, stop, ROW_WORDS)
            if is_prompt:
                self.rows[row] = state
            else:
                assert np.array_equal(self.rows[row], state), "wrong hidden state"
                compared += state.nbytes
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
            (span.sequence.request.prompt, span.sequence.page_tables.pages, span.start, span.stop)
            for span in current.spans
        ]
        for secondary in self.calls:
            secondary.send((is_prompt, spans))
        self.verified_bytes += self._memory.run(is_prompt, spans)
        self.verified_bytes += sum(secondary.recv() for secondary in self.calls)
        return PassResult(tokens=[[] if is_prompt else [Token(0, 1, 0.0)] for _ in current.spans])


class Peer:
    """It exports and lends to whoever asks. On the side `d`, it also keeps making requests.

    Most are imports, whose exporter is told to load from a `d`. The rest run whole, and load from
    a `p`. The holder is a guess, so it may have all of the pages, some or none.
    """

    def __init__(self, name, address, settings, seed, degree):
        self.name, self.side, self.runner = name, name[0], PatternRunner(name, degree)
        self.connector = NixlConnector(name, address, self.runner.reader, settings)
        stage = StageSettings(max_num_batched_tokens=40, always_load=True)
        profile = EngineProfile(PAGES, LONGEST + 1, loop_limits(stage, loops=1, has_gate=False))
        self.scheduler = Scheduler(stage, profile, copier=None, connector=self.connector)
        self.engine = Engine(self.scheduler, self.runner, self)
        self.random, self.seen = random.Random(seed), Counter()
        self.known = {"p": set(), "d": set()} | {self.side: {name}}
        self.doomed = {}  # requests to abort, by the status in which to do it
        self.failed_loads = set()  # that are still to be released

    @property
    def sources(self):
        return sorted(self.known["p"]) if self.side == "d" else []

    def step(self):
        assert self.connector.fatal_error is None
        rng, running = self.random, self.engine.requests
        while self.sources and len(running) < 12:
            name = self._request(rng.choice(self.sources), is_import=rng.random() < 0.65)
            if rng.random() < 0.3:
                self.doomed[name] = rng.choice(["WAITING", "RECEIVING"])
        for output in self.engine.step():
            self.seen[by_side(output.error) or str(output.finish_reason)] += 1
            if output.token:
                worker, holder, tokens, _ = output.request_id.split()
                self.seen.update({("hand-off", worker, self.name): 1, "tokens": int(tokens)})
                self.seen["load", holder, worker] += bool(output.prefill_stats.loaded_tokens.peer)
        for name, status in list(self.doomed.items()):
            if name not in running:
                del self.doomed[name]
            elif STATUSES.get(running[name].blocked_on) == status and rng.random() < 0.3:
                self.engine.abort(name)
                self.seen[f"aborted while {status}"] += 1
        if self.engine.idle:
            wait([self.connector.events], 0.005)

    def poll(self):
        """Give the engine its connector's events, and tally how each load ends."""
        events = self.connector.poll()
        for event in (each for each in events if each.lease in self.scheduler.loads):
            if isinstance(event, Loaded):
                self.seen[loading(self.side, "all came" if all(event.done) else "some came")] += 1
            elif isinstance(event, Failed):
                self.seen[f"{self.side} loading: {by_side(event.reason)}"] += 1
                self.failed_loads.add(event.lease)
            elif event.lease in self.failed_loads:
                self.failed_loads.remove(event.lease)
            else:
                self.seen[loading(self.side, "given up")] += 1
        return events

    def _request(self, source, is_import):
        rng, length = self.random, self.random.randint(1, LONGEST)
        shared = rng.choice(STEMS)[: max(0, length - rng.choice([0, 5, 20, 60]))]
        prompt = *shared, *rng.choices(range(1000), k=length - len(shared))
        worker, lender = self.name, source
        if is_import:
            worker, lender = source, rng.choice(sorted(self.known["d"]))
        name = f"{worker} {lender} {length} {rng.random()}"
        how = {"phase": Phase.IMPORT, "source": source} if is_import else {}
        holder, keeps = Holder(lender, len(shared) // PAGE_TOKENS), rng.random() < 0.5
        self.engine.add(
            Request(name, prompt, SamplingParams(1), holder=holder, source_keeps=keeps, **how)
        )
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

    def let_loans_expire(self):
        """The same for loads, whose reads wait for nothing but the commit."""
        expired = loading(self.side, "{} ended the hand-off: the lease expired")
        before, importer, put_off = self.seen[expired], self.connector._handler.importer, []
        handle = importer.handle

        def unless_lent(message):
            is_loan = isinstance(message, Commit) and message.row is None
            (put_off.append if is_loan else handle)(message)

        with patch.object(importer, "_renew"), patch.object(importer, "handle", unless_lent):
            while self.seen[expired] == before:
                self.step()
        for commit in put_off:
            self.connector.thread.call(handle, commit)

    def let_go(self, peer):
        """Free all that a peer may be reading, and do not tell it."""
        self.connector.thread.call(self.connector._handler.exporter.remove_peer, peer)

    def peer_info(self):
        return self.connector.peer_info

    def add_peer(self, peer, peer_info):
        if peer[0] != self.side:
            self.connector.add_peer(peer, peer_info)
        self.known[peer[0]].add(peer)

    def lose(self, peer):
        if peer in self.sources:  # so that the news meets a hand-off, even if all have timed out
            self._request(peer, is_import=True)
        self.connector.remove_peer(peer)
        self.known[peer[0]].discard(peer)

    def tally(self):
        """Since the last one."""
        seen, self.seen = self.seen + Counter(bytes=self.runner.verified_bytes), Counter()
        self.runner.verified_bytes = 0
        return seen

    def drain(self):
        self.known["p"].clear()
        while self.engine.requests or self.scheduler.leases or self.scheduler.loads:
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
