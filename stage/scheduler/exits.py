"""Early exit: the rules that decide when a generated token leaves the loop."""

import math
from dataclasses import dataclass

from stage.api import LoopLimits, ParamError, SamplingParams, SetupError
from stage.settings import StageSettings


@dataclass(slots=True)
class ExitRule:
    """One token leaves after `earliest` to `latest` loops, and each gate narrows that range."""

    earliest: int
    latest: int
    threshold: float = 1.0
    lag: int = 0  # loops from a gate to the exit that it decides
    cumulative: bool = True
    staying: float = 1.0  # the chance of not having left so far

    def needs_gate(self, depth: int) -> bool:
        """Return whether the gate after `depth` loops can still change anything."""
        return self.earliest < self.latest and depth + self.lag < self.latest

    def is_undecided(self, depth: int) -> bool:
        """Return whether a gate has yet to say if the token goes on after `depth` loops."""
        return self.earliest <= depth < self.latest

    def observe(self, depth: int, gate: float) -> None:
        self.staying = (self.staying if self.cumulative else 1) * (1 - gate)
        if self.earliest == depth + self.lag < self.latest:
            if 1 - self.staying >= self.threshold:
                self.latest = self.earliest
            else:
                self.earliest += 1


def may_exit_early(settings: StageSettings, loops: int, params: SamplingParams) -> bool:
    return settings.exit_mode == "trace" or params.max_loops != loops or params.exit_threshold != 1


def exit_rule_for(settings: StageSettings, params: SamplingParams, output: int) -> ExitRule:
    """Return the rule for a request's output of this index, when it is fed back to the model."""
    low, high, threshold = params.min_loops, params.max_loops, params.exit_threshold
    assert low is not None and high is not None and threshold is not None
    match settings.exit_mode:
        case "trace":
            trace = settings.exit_trace
            depth = min(high, trace[(params.seed + output) % len(trace)])
            return ExitRule(depth, depth)
        case _ if threshold == 1:  # tested for, since a product of gates can round to 1
            return ExitRule(high, high)
        case "gate":
            return ExitRule(low, high, threshold)
        case "delayed":
            return ExitRule(min(low + 1, high), high, threshold, lag=1)
        case "convergence":  # its gate has to exceed the threshold, and not just reach it
            return ExitRule(low, high, math.nextafter(threshold, 1), cumulative=False)
        case "random_lookahead":
            return ExitRule(min(max(low, 2), high), high, threshold, lag=1, cumulative=False)


def loop_limits(settings: StageSettings, loops: int, has_gate: bool) -> LoopLimits:
    """Return what requests may ask for, and refuse settings that the model cannot honour."""
    mode, trace = settings.exit_mode, settings.exit_trace
    is_delayed, is_traced = mode == "delayed", mode == "trace"
    is_shared = settings.kv_layout == "shared"
    refusals = {
        f"stage.exit_mode {mode} needs a model with several loops": mode != "gate" and loops == 1,
        "stage.exit_mode delayed needs a model with an exit gate": is_delayed and not has_gate,
        "stage.exit_mode trace and stage.exit_trace need each other": is_traced != bool(trace),
        f"stage.exit_trace needs depths from 1 to {loops}": any(not 1 <= d <= loops for d in trace),
        f"stage.min_loops needs to be at most {loops}": settings.min_loops > max(2, loops),
        "stage.kv_layout shared needs a model with several loops": is_shared and loops == 1,
    }
    if settings.speculate:
        is_shallow, draft_loops = settings.drafts_with_loops(loops), settings.draft_loops or 0
        refusals |= {
            "stage.proposer loops needs a model with several loops": is_shallow and loops == 1,
            "stage.draft_loops needs drafts from the loops": draft_loops > 0 and not is_shallow,
            "--speculate needs stage.kv_layout last_exited": is_shared,
            "--speculate needs full depth, which stage.exit_mode trace skips": is_traced,
            f"stage.draft_loops needs to be below {loops}": draft_loops >= loops,
        }
    for problem, applies in refusals.items():
        if applies:
            raise SetupError(f"{problem}; change that setting or leave it out")

    gated = mode in ("convergence", "random_lookahead") or (has_gate and mode != "trace")
    high = settings.max_loops or loops
    limits = LoopLimits(loops, gated, settings.min_loops, high, settings.exit_threshold)
    try:
        limits.resolve(SamplingParams())
    except ParamError as error:
        raise SetupError(f"stage.{error}") from None
    return limits
