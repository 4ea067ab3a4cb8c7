"""What to send: requests of one shape, or those of a trace."""

import secrets
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from pdloop import checks
from pdloop.bench.prompts import PromptMaker, Tokens
from pdloop.bench.result import WorkloadSource
from pdloop.bench.traces import read_trace
from pdloop.bench.traces.rows import BLOCK_TOKENS, TraceRow
from stage.api import SetupError


@dataclass(frozen=True)
class Turn:
    """A turn's prompt begins with `kept` tokens of the prompt and reply of the turn `base`."""

    number: int  # within its conversation, from 0
    base: int
    kept: int
    pause_s: float  # after the reply before it
    stand_in: Tokens  # for its own reply, if the server names no tokens


@dataclass(frozen=True)
class WorkloadRequest:
    prompt: Tokens  # of a turn, only what follows the tokens that it keeps
    output_len: int
    time_s: float  # in the trace, after the earliest request
    turn: Turn | None = None


@dataclass(frozen=True)
class Workload:
    source: WorkloadSource
    requests: list[WorkloadRequest]

    def chains(self) -> list[range]:
        """Return the indices of each conversation's turns. Any other request is a chain of one."""
        starts = [n for n, each in enumerate(self.requests) if not (each.turn and each.turn.number)]
        return [range(*ends) for ends in pairwise([*starts, len(self.requests)])]


def fixed(
    input_len: int,
    output_len: int,
    requests: int,
    *,
    seed: int | None = None,
    vocab_size: int | None = None,
) -> Workload:
    checks.at_least(1, input_len=input_len, output_len=output_len, requests=requests)
    source = WorkloadSource(
        requests=requests,
        seed=seed_or_random(seed),
        vocab_size=vocab_size,
        input_len=input_len,
        output_len=output_len,
    )
    return _build(source, [TraceRow(0, input_len, output_len)] * requests)


def from_trace(
    path: Path,
    *,
    requests: int | None = None,
    skip: int = 0,
    max_len: int | None = None,
    shrink: float = 1,
    seed: int | None = None,
    vocab_size: int | None = None,
) -> Workload:
    """Take `requests` rows of a trace. Rows are skipped, shrunk, and then held to `max_len`."""
    checks.at_least(0, skip=skip)
    checks.at_least(1, requests=requests, max_len=max_len, shrink=shrink)
    if shrink > BLOCK_TOKENS:
        raise SetupError(f"--shrink must be at most {BLOCK_TOKENS}, not {shrink:g}")
    rows = read_trace(path)
    if skip >= len(rows):
        raise SetupError(f"--skip {skip} leaves none of the {len(rows)} requests in {path}")
    chosen: list[TraceRow] = []
    left_out = 0
    for row in rows[skip:]:
        if len(chosen) == requests:
            break
        input_len, output_len = shrunk(row.input_len, shrink), shrunk(row.output_len, shrink)
        if max_len and input_len + output_len > max_len:
            left_out += 1
        else:
            chosen.append(row._replace(input_len=input_len, output_len=output_len))
    if not chosen:
        raise SetupError(f"--max-len {max_len} leaves out every request of {path}; try --shrink")
    if requests and len(chosen) < requests:
        raise SetupError(f"--requests is {requests}, but {path} has only {len(chosen)} to give")
    source = WorkloadSource(
        requests=len(chosen),
        seed=seed_or_random(seed),
        vocab_size=vocab_size,
        trace=path.name,
        skip=skip,
        max_len=max_len,
        shrink=shrink,
        left_out=left_out,
    )
    return _build(source, chosen)


def shrunk(length: int, shrink: float) -> int:
    return max(1, round(length / shrink))


def seed_or_random(seed: int | None) -> int:
    """Pick a seed if none is given, since repeated prompts would measure the prefix cache."""
    if seed is not None and not 0 <= seed < 2**63:
        raise SetupError(f"--seed must be from 0 to 2**63 - 1, not {seed}")
    return secrets.randbits(32) if seed is None else seed


def _build(source: WorkloadSource, rows: list[TraceRow]) -> Workload:
    checks.at_least(4, vocab_size=source.vocab_size)
    prompts = PromptMaker(source.seed, source.vocab_size, source.shrink)
    origin = min(row.time_s for row in rows)
    requests = [
        WorkloadRequest(
            prompts.make(row.input_len, row.hash_ids), row.output_len, row.time_s - origin
        )
        for row in rows
    ]
    return Workload(source, requests)
