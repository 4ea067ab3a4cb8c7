"""When a generated token leaves the loop."""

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
        """Whether the gate after `depth` loops can still change anything."""
        return self.earliest < self.latest and depth + self.lag < self.latest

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
    """For a request's output of that index, as it is fed back."""
    least, most, threshold = params.min_loops, params.max_loops, params.exit_threshold
    assert least is not None and most is not None and threshold is not None
    match settings.exit_mode:
        case "trace":
            trace = settings.exit_trace
            depth = min(most, trace[(params.seed + output) % len(trace)])
            return ExitRule(depth, depth)
        case _ if threshold == 1:  # tested for, since a product of gates can round to 1
            return ExitRule(most, most)
        case "gate":
            return ExitRule(least, most, threshold)
        case "delayed":
            return ExitRule(min(least + 1, most), most, threshold, lag=1)
        case "random_lookahead":
            return ExitRule(min(max(least, 2), most), most, threshold, lag=1, cumulative=False)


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
