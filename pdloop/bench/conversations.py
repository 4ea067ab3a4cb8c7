"""Choosing conversations from a folder, and planning what each turn keeps of earlier ones."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pdloop import checks
from pdloop.bench.prompts import PromptMaker
from pdloop.bench.result import WorkloadSource
from pdloop.bench.traces import agents
from pdloop.bench.traces.agents import TraceConversation
from pdloop.bench.workload import Turn, Workload, WorkloadRequest, seed_or_random, shrunk
from stage.api import SetupError


class _PlannedTurn(NamedTuple):
    base: int
    kept: int
    input_len: int
    output_len: int
    pause_s: float


def from_folder(
    folder: Path,
    *,
    conversations: int | None = None,
    turns: int | None = None,
    skip: int = 0,
    max_len: int | None = None,
    max_pause: float | None = None,
    shrink: float = 1,
    seed: int | None = None,
    vocab_size: int | None = None,
) -> Workload:
    """Take conversations in the order of their files' names.

    `skip` counts only those that are not left out, so its multiples of `conversations` give sets
    that share none.
    """
    checks.at_least(0, skip=skip, max_pause=max_pause)
    checks.at_least(1, conversations=conversations, turns=turns, max_len=max_len, shrink=shrink)
    checks.at_least(4, vocab_size=vocab_size)
    seed = seed_or_random(seed)
    fitting: list[tuple[str, list[_PlannedTurn]]] = []
    left_out = 0
    for path in agents.files_in(folder):
        plan = _plan(agents.read(path), turns, shrink)
        if not _fits(plan, turns, max_len, max_pause):
            left_out += len(fitting) >= skip
            continue
        fitting.append((path.name, plan))
        if len(fitting) - skip == conversations:
            break
    if len(fitting) < (needed := skip + (conversations or 1)):
        limits = checks.flags_given(turns=turns, max_len=max_len, max_pause=max_pause)
        within = f" within {' and '.join(limits)}" if limits else ""
        raise SetupError(
            f"{folder} has {len(fitting)} conversations{within},"
            f" but --skip and --conversations need {needed}"
        )
    names, plans = zip(*fitting[skip:], strict=True)
    source = WorkloadSource(
        requests=sum(map(len, plans)),
        seed=seed,
        vocab_size=vocab_size,
        trace=folder.resolve().name,
        skip=skip,
        max_len=max_len,
        shrink=shrink,
        left_out=left_out,
        conversations=names,
        turns=turns,
        max_pause_s=max_pause,
    )
    prompts = PromptMaker(seed, vocab_size, shrink)
    return Workload(source, [request for plan in plans for request in _requests(plan, prompts)])


def _plan(conversation: TraceConversation, turns: int | None, shrink: float) -> list[_PlannedTurn]:
    """Base each turn on the earlier one of which it keeps the most."""
    traced = conversation.turns[:turns]
    blocks = [np.array(turn.hash_ids) for turn in traced]
    plan: list[_PlannedTurn] = []
    for number, turn in enumerate(traced):
        wanted = shrunk(turn.input_len, shrink)
        options = [(0, 0, wanted)]  # each has the tokens kept, the base and the prompt's length
        for base, earlier in enumerate(plan):
            common = _common_length(blocks[base], blocks[number])
            if 0 < common == len(blocks[base]) and turn.input_len > traced[base].input_len:
                kept = earlier.input_len + earlier.output_len
                # The trace may have dropped part of a reply, such as its thoughts.
                options.append((kept, base, max(wanted, kept + 1)))
            else:
                kept = round(common * conversation.block_tokens / shrink)
                options.append((min(kept, earlier.input_len, wanted), base, wanted))
        kept, base, input_len = max(options)
        pause_s = (turn.think_time or 0) / shrink if number else 0
        plan.append(_PlannedTurn(base, kept, input_len, shrunk(turn.output_len, shrink), pause_s))
    return plan


def _common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


def _fits(
    plan: list[_PlannedTurn], turns: int | None, max_len: int | None, max_pause: float | None
) -> bool:
    return (
        len(plan) >= (turns or 0)
        and (max_len is None or all(turn.input_len + turn.output_len <= max_len for turn in plan))
        and (max_pause is None or all(turn.pause_s <= max_pause for turn in plan))
    )


def _requests(plan: list[_PlannedTurn], prompts: PromptMaker) -> Iterator[WorkloadRequest]:
    for number, planned in enumerate(plan):
        new = prompts.unshared(planned.input_len - planned.kept)
        stand_in = prompts.unshared(planned.output_len)
        turn = Turn(number, planned.base, planned.kept, planned.pause_s, stand_in)
        yield WorkloadRequest(new, planned.output_len, 0, turn)
