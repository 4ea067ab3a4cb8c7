"""Scoring and timing each setting."""

import math
from collections.abc import Sequence
from itertools import cycle, islice
from statistics import fmean, median

from tqdm import tqdm

from pdloop.sweep.result import Setting, SweepRow
from pdloop.sweep.server import Score, Server
from pdloop.sweep.windows import ScoringWindow
from stage.api import SetupError

_MAX_DEPTHS = 8
_THRESHOLDS = 0.3, 0.5, 0.7, 0.9, 0.97
_ROUNDS = 5
_PROMPT_TOKENS = 64  # of a stream that is timed


def choose_settings(
    server: Server, depths: Sequence[int] | None, thresholds: Sequence[float] | None
) -> list[Setting]:
    """Return the full depth, and then the given settings or a spread of them."""
    loops = server.loops
    if depths is None:
        depths = [math.ceil(loops * step / _MAX_DEPTHS) for step in range(1, _MAX_DEPTHS)]
    if thresholds is None:
        thresholds = _THRESHOLDS if server.has_gate else ()
    for depth in depths:
        if not 1 <= depth <= loops:
            raise SetupError(f"--depths must be from 1 to the model's {loops}, not {depth}")
    for threshold in thresholds:
        if not 0 <= threshold <= 1:
            raise SetupError(f"--thresholds must be from 0 to 1, not {threshold:g}")
        if threshold < 1 and not server.has_gate:
            cure = "serve it with --set stage.exit_mode=convergence"
            raise SetupError(f"--thresholds needs a gate, which {server.model} lacks; {cure}")
    fixed = [Setting(depth) for depth in sorted({loops, *depths}, reverse=True)]
    return fixed + [Setting(loops, each) for each in sorted({*thresholds} - {1}, reverse=True)]


def measure(
    server: Server,
    windows: list[ScoringWindow],
    settings: list[Setting],
    streams: int,
    output_len: int,
) -> list[SweepRow]:
    """Time first, since that is short and is what the server may refuse."""
    rates = _time(server, windows, settings, streams, output_len)
    scores = _score(server, windows, settings)
    full = scores[settings[0]]
    return [
        SweepRow(
            **setting._asdict(),
            perplexity=_perplexity(scored),
            loss=_perplexity(scored) / _perplexity(full) - 1,
            agreement=fmean(a.likeliest == b.likeliest for a, b in zip(scored, full, strict=True)),
            mean_depth=fmean(score.depth for score in scored),
            tokens_per_s=median(rates[setting]),
            rounds=rates[setting],
        )
        for setting, scored in scores.items()
    ]


def _score(
    server: Server, windows: list[ScoringWindow], settings: list[Setting]
) -> dict[Setting, list[Score]]:
    scores = {setting: list[Score]() for setting in settings}
    total = sum(len(window.tokens) for window in windows) * len(settings)
    with tqdm(desc="scoring", total=total, unit="token", mininterval=1) as bar:
        for window in windows:
            for setting in settings:
                scores[setting] += server.score(window.place, window.tokens, window.first, setting)
                bar.update(len(window.tokens))
    return scores


def _time(
    server: Server,
    windows: list[ScoringWindow],
    settings: list[Setting],
    streams: int,
    output_len: int,
) -> dict[Setting, list[float]]:
    """Let the settings take turns, so that a drift in the machine's speed touches them alike."""
    room = min(_PROMPT_TOKENS, server.max_model_len - output_len)
    chosen = list(islice(cycle(windows), _ROUNDS * streams))
    rates = {setting: list[float]() for setting in settings}
    with tqdm(desc="timing", total=_ROUNDS * len(settings), unit="run", mininterval=1) as bar:
        for seed in range(_ROUNDS):
            batch = [each.tokens[: max(each.first, room)][-room:] for each in chosen[seed::_ROUNDS]]
            for setting in settings:
                rates[setting].append(server.time_streams(batch, output_len, seed, setting))
                bar.update()
    return rates


def _perplexity(scores: list[Score]) -> float:
    return math.exp(min(-fmean(score.logprob for score in scores), 700))  # short of an overflow
