"""A router's grammars. Each is built once, and only for as long as a request waits for it."""

import asyncio
import hashlib
from collections import OrderedDict
from dataclasses import dataclass

from pd.grammars.builder_pool import BuilderPool, BuilderSpec, BuiltGrammar
from router.errors import refusal

_SMALL_BYTES = 2**14
_LARGE_NICENESS = 8  # so that building a large grammar takes little from the workers' cores
_CACHE_BYTES = 2**24
_CACHE_ENTRIES = 1024

_Key = tuple[str, bytes]  # a tenant, and a spec's digest


@dataclass
class _Build:
    task: asyncio.Task[BuiltGrammar]
    waiters: int = 0


class GrammarBuilders:
    """Small and large specs have pools of their own, so that a small one never waits for a large.

    Tenants share no grammar, or one could tell from the time what another has sent.
    """

    def __init__(self, spec: BuilderSpec) -> None:
        self._small = BuilderPool(spec, niceness=0)
        self._large = BuilderPool(spec, _LARGE_NICENESS)
        self._builds: dict[_Key, _Build] = {}
        self._answers = OrderedDict[_Key, BuiltGrammar]()  # the least recently used first
        self._cached_bytes = 0

    async def build(self, spec: bytes, tenant: str = "") -> str:
        key = tenant, hashlib.sha256(spec).digest()
        if built := self._answers.get(key):
            self._answers.move_to_end(key)
        else:
            built = await self._join_build(key, spec)
        if built.is_refused:
            raise refusal(built.text)
        return built.text

    async def _join_build(self, key: _Key, spec: bytes) -> BuiltGrammar:
        if key not in self._builds:
            self._builds[key] = _Build(asyncio.create_task(self._build_and_keep(key, spec)))
        build = self._builds[key]
        build.waiters += 1
        try:
            return await asyncio.shield(build.task)
        finally:
            build.waiters -= 1
            if not build.waiters:
                self._builds.pop(key).task.cancel()

    async def _build_and_keep(self, key: _Key, spec: bytes) -> BuiltGrammar:
        pool = self._small if len(spec) <= _SMALL_BYTES else self._large
        built = await pool.build(spec, tenant=key[0])
        self._answers[key] = built
        self._cached_bytes += len(built.text)
        while self._cached_bytes > _CACHE_BYTES or len(self._answers) > _CACHE_ENTRIES:
            self._cached_bytes -= len(self._answers.popitem(last=False)[1].text)
        return built
