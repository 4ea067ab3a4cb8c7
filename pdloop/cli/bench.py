"""The flags of `pdloop bench`. All heavy imports wait until it runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pdloop import checks
from pdloop.cli.options import Float, Int, Key, Text, flag
from stage.api import SetupError

if TYPE_CHECKING:
    from pdloop.bench.workload import Workload

_SHAPE = {"input_len": 128, "output_len": 128, "requests": 32}
_REQUESTS = f"{_SHAPE['requests']}, or the whole trace"
_TRACE_ONLY = ("skip", "max_len", "shrink")
_FOLDER_ONLY = ("conversations", "turns", "max_pause")
_ANY_WORKLOAD = ("requests", "seed", "vocab_size")
_RUN = ("clients", "rate", "speed", "model", "max_ttft_ms", "max_gap_ms", "timeout", "label")


def bench(
    context: typer.Context,
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="URL", help="The server; with --plot, saved results instead."),
    ] = None,
    input_len: Annotated[Int, flag("N", "Tokens in each prompt.", _SHAPE["input_len"])] = None,
    output_len: Annotated[Int, flag("N", "Tokens in each reply.", _SHAPE["output_len"])] = None,
    requests: Annotated[Int, flag("N", "Requests to send.", _REQUESTS)] = None,
    trace: Annotated[
        Path | None, flag("PATH", "Azure CSV, Mooncake JSON Lines, or a folder of conversations.")
    ] = None,
    conversations: Annotated[Int, flag("N", "Conversations to replay.", "all")] = None,
    turns: Annotated[Int, flag("N", "Turns of each; shorter ones are left out.", "all")] = None,
    skip: Annotated[Int, flag("N", "Pass over the first N requests or conversations.", 0)] = None,
    shrink: Annotated[
        Float, flag("F", "Divide lengths, and conversations' pauses, by F.", 1)
    ] = None,
    max_len: Annotated[Int, flag("N", "Leave out what is over N tokens, in plus out.")] = None,
    max_pause: Annotated[
        Float, flag("SECONDS", "Leave out conversations that pause longer.")
    ] = None,
    clients: Annotated[Int, flag("N", "A closed loop of N clients.", "1 without a trace")] = None,
    rate: Annotated[Float, flag("R", "Poisson arrivals, R a second.")] = None,
    speed: Annotated[Float, flag("X", "Replay the trace X times as fast.", 1)] = None,
    max_ttft_ms: Annotated[Float, flag("MS", "Goodput's limit on the first token.")] = None,
    max_gap_ms: Annotated[Float, flag("MS", "Goodput's limit on every token gap.")] = None,
    model: Annotated[Text, flag("NAME", "The name in the API.", "the server's first")] = None,
    api_key: Key = None,
    vocab_size: Annotated[Int, flag("N", "Keep token ids below N, for a tiny model.")] = None,
    timeout: Annotated[Float, flag("SECONDS", "The longest that a request may take.", 600)] = None,
    seed: Annotated[Int, flag("N", "For prompts and arrivals.", "random")] = None,
    label: Annotated[Text, flag("TEXT", "The result's name in plots.", "the URL")] = None,
    output: Annotated[Path | None, flag("FILE", "Save the result as JSON.")] = None,
    plot: Annotated[Path | None, flag("IMAGE", "Plot saved results, and run nothing.")] = None,
) -> None:
    """Measure any OpenAI-style server, or plot saved results together."""
    flags = {name: value for name, value in context.params.items() if value is not None}
    if plot:
        # The key may come from the environment.
        _refuse(flags, flags.keys() - {"targets", "plot", "api_key"}, "does not go with --plot")
        _plot(targets or [], plot)
        return
    if not targets or len(targets) > 1 or targets[0].endswith(".json"):
        raise SetupError("give one URL to measure, or --plot IMAGE and saved results")
    if trace:
        _refuse(flags, {"input_len", "output_len"}, "does not go with --trace, which has lengths")
    else:
        _refuse(flags, {*_TRACE_ONLY, *_FOLDER_ONLY, "speed"}, "needs --trace")
    if output:
        checks.writable(output)
        if trace and trace.resolve() == output.resolve():
            raise SetupError(f"--output would overwrite the trace {trace}")
        if trace and trace.resolve() == output.resolve().parent:
            raise SetupError(f"--output must lie outside {trace}, which is only for conversations")

    from pdloop.bench import report, runner

    load = _workload(trace, flags)
    result = runner.run(targets[0], load, api_key=api_key, progress=True, **_pick(flags, *_RUN))
    try:
        if output:
            result.save(output)
    finally:  # neither a full disk nor a closed pipe may cost both the file and the report
        typer.echo(report.report(result))
    raise typer.Exit(130 if result.summary.unfinished else 1 if result.summary.failed else 0)


def _workload(trace: Path | None, flags: dict[str, Any]) -> "Workload":
    from pdloop.bench import conversations, workload

    if not trace:
        return workload.fixed(**_SHAPE | _pick(flags, *_SHAPE, *_ANY_WORKLOAD))
    if trace.is_dir():
        _refuse(flags, {"requests"}, "does not go with a folder; give --conversations and --turns")
        chosen = _pick(flags, *_TRACE_ONLY, *_FOLDER_ONLY, *_ANY_WORKLOAD)
        return conversations.from_folder(trace, **chosen)
    _refuse(flags, set(_FOLDER_ONLY), f"needs a folder of conversations, and {trace} is not one")
    return workload.from_trace(trace, **_pick(flags, *_TRACE_ONLY, *_ANY_WORKLOAD))


def _plot(files: list[str], image: Path) -> None:
    if not files or any("://" in file for file in files):
        raise SetupError("--plot takes saved results, as in: pdloop bench --plot out.png a.json")

    from pdloop.bench import plot, result

    plot.plot([result.load(Path(file)) for file in files], image)


def _pick(flags: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: flags[name] for name in names if name in flags}


def _refuse(flags: dict[str, Any], names: set[str], reason: str) -> None:
    if found := sorted(names & flags.keys()):
        raise SetupError(f"{checks.flag(found[0])} {reason}")
