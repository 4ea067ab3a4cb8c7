"""The sets of conversations that conversations.py replays, their memory, and their targets."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from pdloop.bench.conversations import from_folder
from pdloop.bench.result import TurnsSummary
from pdloop.bench.workload import Workload
from stage.api import SetupError

from peers.scoreboard import Figure, Sheet, Target, gap
from peers.systems import ADAPTIVE, CONTEXT, SPLIT, VLLM

CONVERSATIONS, TURNS, SHRINK = 8, 12, 32
MAX_PAUSE_S = 10  # once shrunk; a longer pause would set the run's length, whatever the server
HELD_TOKENS, TOLERANCE = 19_712, 0.03  # at a set's end; a quarter of it is whole pages
AMPLE, SCARCE = "ample", "scarce"
KV_TOKENS = {AMPLE: HELD_TOKENS * 2, SCARCE: HELD_TOKENS // 2}


def make(folder: Path, numbers: Collection[int]) -> dict[int, Workload]:
    """Return the sets with these numbers, which count from 1.

    A set is the next run of conversations that holds `HELD_TOKENS`. So one size of pool is right
    for all sets, and a server need not be started again between them.
    """
    choose = partial(
        from_folder, folder, turns=TURNS, shrink=SHRINK, max_len=CONTEXT, max_pause=MAX_PAUSE_S
    )
    sizes, skips = held_tokens(choose()), list[int]()
    for skip in range(len(sizes) - CONVERSATIONS + 1):
        is_free = not skips or skip >= skips[-1] + CONVERSATIONS
        if is_free and abs(sum(sizes[skip:][:CONVERSATIONS]) / HELD_TOKENS - 1) <= TOLERANCE:
            skips.append(skip)
    if max(numbers) > len(skips):
        raise SetupError(f"{folder} gives {len(skips)} sets, so there is no set {max(numbers)}")
    return {n: choose(skip=skips[n - 1], conversations=CONVERSATIONS) for n in numbers}


def held_tokens(workload: Workload) -> list[int]:
    """Return each conversation's length at its end."""
    lasts = (workload.requests[chain[-1]] for chain in workload.chains())
    return [last.turn.kept + len(last.prompt) + last.output_len for last in lasts]


def describe(workload: Workload) -> str:
    source = workload.source
    return (
        f"(--skip {source.skip}) runs from {source.conversations[0]} to {source.conversations[-1]},"
        f" and holds {sum(held_tokens(workload)):,} tokens at its end"
    )


def _of_turns(
    name: str, digits: int, load: str, read: Callable[[TurnsSummary], float | None]
) -> Figure:
    return Figure(f"{load}: {name}", digits, load, lambda s: s.turns and read(s.turns))


def _first_token(load: str, turns: str, rank: str) -> Figure:
    def seconds(summary: TurnsSummary) -> float | None:
        ms = getattr(summary, f"{turns}_ttft_ms")
        return ms and getattr(ms, rank) / 1000

    return _of_turns(f"{turns} turns' first token {rank}, s", 2, load, seconds)


def _figures(load: str) -> dict[str, Figure]:
    return {
        "rate": Figure(f"{load}: turns/s", 3, load, lambda summary: summary.requests_per_s),
        **{
            f"{turns} {rank}": _first_token(load, turns, rank)
            for turns in ("first", "later")
            for rank in ("p50", "p90")
        },
        "gap": gap(load, load, "p99"),
        "computed": _of_turns("prompt tokens computed", 0, load, lambda s: s.computed_tokens),
        "over ideal": _of_turns("computed over the ideal", 3, load, lambda s: s.over_ideal),
    }


_AMPLE, _SCARCE = _figures(AMPLE), _figures(SCARCE)
_GOALS = (  # each has the figure, the peer, the ratio and whether that is a floor
    (_AMPLE["rate"], VLLM, 1.8, True),
    (_AMPLE["later p50"], VLLM, 0.6, False),
    (_AMPLE["later p90"], VLLM, 2, False),
    (_AMPLE["gap"], VLLM, 0.25, False),
    (_AMPLE["over ideal"], None, 1.06, False),
    (_SCARCE["rate"], VLLM, 6, True),
    (_SCARCE["gap"], VLLM, 0.25, False),
    (_SCARCE["over ideal"], None, 1.06, False),
)
SHEET = Sheet(
    targets=[Target(figure, ours, *goal) for ours in (SPLIT, ADAPTIVE) for figure, *goal in _GOALS],
    tables=[[*_AMPLE.values()], [*_SCARCE.values()]],
    heading="set {}".format,
    one="set of conversations",
    many="sets",
)
