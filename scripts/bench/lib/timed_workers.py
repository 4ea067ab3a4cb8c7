"""Simulated workers whose prompts and steps take the time that a cost model gives them."""

import asyncio
import time
from collections import defaultdict
from dataclasses import replace
from itertools import islice

from pd.worker import messages as control
from router import messages
from router.messages import StepReport
from router.supervision import Heartbeat
from stage.api import Costs, Demand, EngineStats, FinishReason, Output, PrefillStats, Request, Token

from lib.simulation import INFO, MEASURED, SimulatedWorker

# Roughly those of a large model on a GPU, which is slow enough for one core to drive eight.
COSTS = Costs(coda=2e-3, loop=28e-3, row=2e-4, kv_read=1e-7, attention=1e-9)
SLOTS, CHUNK = 64, 1024


class TimedWorker(SimulatedWorker):
    """It caches nothing, except that a stream which moves to it needs no prompt computed."""

    info = replace(INFO, costs=COSTS, caches_prefixes=False, settings={"max_num_seqs": SLOTS})

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        self._prompts: dict[str, tuple[Request, int, TimedWorker]] = {}  # with the tokens done
        self._sources: dict[str, TimedWorker] = {}
        self._busy_s = self._bare_s = 0.0
        self._task = asyncio.create_task(self._run())

    def _handle(self, router: str, message: object) -> None:
        match message:
            case messages.Submit(requests):
                for request in requests:
                    source = self._sources[request.id] = self._peers.get(request.source, self)
                    done = len(request.prompt) if request.outputs else 0
                    source._prompts[request.id] = request, done, self
            case messages.Abort(name):
                self._streams.pop(name, None)
                self._sources.pop(name, self)._prompts.pop(name, None)
            case _:
                super()._handle(router, message)

    async def _run(self) -> None:
        due = time.monotonic()
        while True:
            seconds = self._chunk() + self._step()
            self._busy_s += seconds
            due = max(due + (seconds or 0.002), time.monotonic() - 0.005)
            await asyncio.sleep(due - time.monotonic())

    def _chunk(self) -> float:
        """Hand over the prompts that the last batch has ended, and begin the next batch."""
        room, seconds = CHUNK, 0.0
        for name, (request, done, importer) in list(self._prompts.items()):
            if done == len(request.prompt):
                del self._prompts[name], importer._sources[name]
                importer._streams[name] = request, len(request.outputs), PrefillStats()
            elif rows := min(room, len(request.prompt) - done):
                self._prompts[name], room = (request, done + rows, importer), room - rows
                seconds += COSTS.prompt(1, done, done + rows)
        self._bare_s += COSTS.step(1, 1, 0) * (CHUNK / 2 <= room < CHUNK)
        return seconds and seconds + COSTS.loop

    def _step(self) -> float:
        outputs, context = defaultdict(list), 0
        for name, (request, made, stats) in (batch := list(islice(self._streams.items(), SLOTS))):
            self._streams[name], context = (request, made + 1, None), context + len(request.prompt)
            finish = FinishReason.LENGTH if made + 1 == request.params.max_tokens else None
            output = Output(name, Token(1000, 1, -1.0), finish, "", stats)
            outputs[messages.router_of(name)].append(output)
            if finish:
                del self._streams[name]
        for router, share in outputs.items():
            self._channel.send(router, StepReport(share))
        self._bare_s += COSTS.step(1, 1, 0) * bool(batch)
        return COSTS.step(1, len(batch), context) * bool(batch)

    def report(self, beats: bool) -> None:
        streams, times = len(self._streams), {"busy_s": self._busy_s, "bare_s": self._bare_s}
        lacking = max(0, streams - SLOTS)
        demand = Demand(len(self._prompts), streams - lacking, lacking_slots=lacking, **times)
        stats = EngineStats(
            streams + len(self._prompts), demand=demand, **MEASURED | {"costs": COSTS}
        )
        for message in [Heartbeat()] * beats + [stats]:
            self._control.send(control.SUPERVISOR, message)
