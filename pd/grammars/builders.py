"""The processes that build grammars for the router, so that a hostile one harms only itself."""

import asyncio
import os
import signal
from asyncio.subprocess import PIPE, Process
from pathlib import Path

import msgspec

from pd.launchers.child import module_command
from router.errors import ApiError, refusal
from router.text.grammars.spec import GrammarSpec

_PROCESSES = 2  # so that one slow grammar does not hold up the next
_MAX_ANSWER_BYTES = 2**28


class GrammarBuilders:
    """A process starts when it is first needed, and again after a grammar has ended it.

    All end with the router.
    """

    def __init__(self, folder: Path, timeout_s: float) -> None:
        self._folder, self._timeout_s = folder, timeout_s
        self._permits = asyncio.Semaphore(_PROCESSES)
        self._idle: list[Process] = []

    async def build(self, spec: bytes) -> str:
        async with self._permits:
            self._idle = [process for process in self._idle if process.returncode is None]
            process = self._idle.pop() if self._idle else await self._start()
            assert process.stdin and process.stdout
            process.stdin.write(spec + b"\n")
            line = await process.stdout.readline()
            if not line.endswith(b"\n"):
                raise self._failure(spec, await process.wait())
            self._idle.append(process)
        answer = msgspec.json.decode(line, type=dict[str, str])
        if "error" in answer:
            raise refusal(answer["error"])
        return answer["grammar"]

    async def _start(self) -> Process:
        return await asyncio.create_subprocess_exec(
            *module_command("pd.grammars.builder_process"),
            *(self._folder, str(self._timeout_s), str(os.getpid())),
            stdin=PIPE,
            stdout=PIPE,
            limit=_MAX_ANSWER_BYTES,
        )

    def _failure(self, spec: bytes, status: int) -> ApiError:
        place = msgspec.json.decode(spec, type=GrammarSpec).place
        if status == -signal.SIGPROF:
            return refusal(f"{place}: it takes over the limit of {self._timeout_s:g} s to compile")
        if status in (-signal.SIGSEGV, -signal.SIGABRT):
            return refusal(f"{place}: its rules or references are nested too deeply")
        return ApiError(500, f"the process that builds grammars ended with status {status}")
