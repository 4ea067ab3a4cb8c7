"""Sharing out grammar builders, with processes that do as each spec says."""

import asyncio
import os
import signal
import sys

import msgspec
import psutil
import pytest
import uvloop

from pd.grammars import builder_pool, builders
from pd.host import child
from router.errors import ApiError
from tests.support.serving.scripted import eventually

# It notes each spec that it takes, and answers once no file has that spec's name.
BUILDER = """
import json, os, sys, time
from pd.grammars.builder_pool import CODEC, BuilderSpec, BuiltGrammar
from pd.host.child import receive_spec
from transport.pipe import Pipe
os.chdir(receive_spec(BuilderSpec).folder)
pipe = Pipe(0, CODEC)
while True:
    name = json.loads(next(pipe.receive(None)))["form"]
    with open("taken", "a") as taken:
        print(name, os.getpid(), file=taken)
    while os.path.exists(name):
        time.sleep(0.002)
    if name == "fatal":
        sys.exit(3)
    pipe.send(BuiltGrammar(name))
"""
LARGE = 200_000


class Bench:
    def __init__(self, folder):
        self._folder = folder
        self._builders = builders.GrammarBuilders(builder_pool.BuilderSpec(str(folder), 5))
        (folder / "taken").touch()

    def build(self, name, size=0, tenant="", hold=False):
        if hold:
            (self._folder / name).touch()
        spec = msgspec.json.encode({"format": None, "max_depth": 1, "form": name}) + b" " * size
        return asyncio.create_task(self._builders.build(spec, tenant))

    def release(self, name):
        (self._folder / name).unlink()

    @property
    def names(self):
        return (self._folder / "taken").read_text().split()[::2]

    @property
    def pids(self):
        return list(map(int, (self._folder / "taken").read_text().split()[1::2]))

    async def taken(self, count):
        await eventually(lambda: len(self.pids) == count)

    async def close(self):
        for process in [*self._builders._small._idle, *self._builders._large._idle]:
            process.kill()
            await process.child.ended()


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(child, "module_command", lambda _: [sys.executable, "-c", BUILDER])

    async def main(scenario):
        bench = Bench(tmp_path)
        try:
            await asyncio.wait_for(scenario(bench), 30)
        finally:
            await bench.close()

    return lambda scenario: uvloop.run(main(scenario))


def test_equal_grammars_are_built_once_for_each_tenant_also_if_the_first_client_leaves(run):
    @run
    async def _(bench):
        first, *others = [bench.build("a", hold=True) for _ in range(30)]
        await bench.taken(1)
        first.cancel()
        await asyncio.wait([first])
        bench.release("a")
        assert {*await asyncio.gather(*others), await bench.build("a")} == {"a"}
        assert bench.names == ["a"]
        await bench.build("a", tenant="another")
        assert bench.names == ["a", "a"]


def test_the_grammar_that_was_used_longest_ago_leaves_the_cache(run, monkeypatch):
    monkeypatch.setattr(builders, "_CACHE_BYTES", 2 * len("a"))

    @run
    async def _(bench):
        for name in "abacab":
            await bench.build(name)
        assert bench.names == list("abcb")


def test_a_small_grammar_passes_large_ones_and_those_end_when_their_clients_leave(run):
    @run
    async def _(bench):
        large = [bench.build(f"large{number}", LARGE, hold=True) for number in range(30)]
        await bench.taken(2)
        assert await bench.build("small") == "small"
        *busy, small = map(psutil.Process, bench.pids)
        assert all(each.nice() == min(small.nice() + 8, 19) for each in busy)
        for task in large:
            task.cancel()
        await eventually(lambda: not any(each.is_running() for each in busy))
        assert await bench.build("later", LARGE) == "later"
        assert bench.names[2:] == ["small", "later"]


def test_of_those_that_wait_for_one_pool_the_smallest_goes_first(run):
    @run
    async def _(bench):
        held = [bench.build(name, LARGE, hold=True) for name in "ab"]
        await bench.taken(2)
        waiting = bench.build("larger", 2 * LARGE), bench.build("smaller", LARGE)
        await eventually(lambda: len(bench._builders._large._waiting.get("", ())) == 2)
        bench.release("a")
        await asyncio.gather(*waiting)
        bench.release("b")
        await asyncio.gather(*held)
        assert bench.names[2:] == ["smaller", "larger"]


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_builders_that_freeze_or_die_are_replaced_and_the_request_is_served(
    run, monkeypatch, fault
):
    @run
    async def _(bench):
        await asyncio.gather(bench.build("a"), bench.build("b"))
        lost, wait = bench.pids, builder_pool._wait_unless_frozen
        for pid in lost:
            os.kill(pid, fault)
        monkeypatch.setattr(builder_pool, "_TICK_S", 0.001)
        monkeypatch.setattr(  # at this pace, a healthy builder could seem frozen too
            builder_pool,
            "_wait_unless_frozen",
            lambda task, pid: wait(task, pid) if pid in lost else asyncio.wait([task]),
        )
        assert await bench.build("c") == "c"
        await eventually(lambda: not any(map(psutil.pid_exists, lost)))


def test_a_grammar_that_ends_every_builder_is_tried_twice(run):
    @run
    async def _(bench):
        with pytest.raises(ApiError, match="ended with status 3"):
            await bench.build("fatal")
        assert bench.names == ["fatal"] * 2


def test_tenants_take_turns_at_the_builders():
    async def wait(tenant, rank):
        async with pool._permit(tenant, rank):
            order.append(tenant)
            await asyncio.sleep(0)

    async def main():
        await asyncio.gather(*(wait("flood", rank) for rank in range(20)), wait("light", 99))

    pool, order = builder_pool.BuilderPool(None, 0), []
    asyncio.run(main())
    assert order.index("light") <= 3
