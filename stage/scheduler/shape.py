"""All that a scheduler knows of its model and its pool."""

from dataclasses import dataclass

from stage.api import Costs, LoopLimits, ParamError, SamplingParams, SetupError
from stage.settings import StageSettings

_SMALL_MODEL = Costs(coda=1e-3, loop=1e-2, row=1e-3, kv_read=1e-6, attention=1e-7)


@dataclass(frozen=True)
class EngineProfile:
    pages: int
    loops: int
    coda_cost: float = 0.0  # of a prelude and a coda, in loops
    costs: Costs = _SMALL_MODEL  # a guess, until batches have been timed


def loop_limits(settings: StageSettings, loops: int, has_gate: bool) -> LoopLimits:
    """What requests may ask for. Settings that the model cannot honour are refused by name."""
    mode, trace = settings.exit_mode, settings.exit_trace
    refusals = {
        f"stage.exit_mode {mode} needs a model with several loops": mode != "gate" and loops == 1,
        "stage.exit_mode delayed needs a model with an exit gate": mode == "delayed"
        and not has_gate,
        "stage.exit_mode trace and stage.exit_trace need each other": (mode == "trace")
        != bool(trace),
        f"stage.exit_trace needs depths from 1 to {loops}": any(not 1 <= d <= loops for d in trace),
        f"stage.min_loops needs to be at most {loops}": settings.min_loops > max(2, loops),
        "stage.kv_layout shared needs a model with several loops": (
            settings.kv_layout == "shared" and loops == 1
        ),
    }
    if settings.speculate:
        refusals |= {
            "--speculate needs a model with several loops": loops == 1,
            "--speculate needs stage.kv_layout last_exited": settings.kv_layout == "shared",
            "--speculate needs full depth, which stage.exit_mode trace skips": mode == "trace",
            f"stage.draft_loops needs to be below {loops}": (settings.draft_loops or 0) >= loops,
        }
    for problem, applies in refusals.items():
        if applies:
            raise SetupError(f"{problem}; change that setting or leave it out")

    gated = mode == "random_lookahead" or (has_gate and mode != "trace")
    most = settings.max_loops or loops
    limits = LoopLimits(loops, gated, settings.min_loops, most, settings.exit_threshold)
    try:
        limits.resolve(SamplingParams())
    except ParamError as error:
        raise SetupError(f"stage.{error}") from None
    return limits
