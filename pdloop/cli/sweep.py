"""The flags of `pdloop sweep`. All heavy imports wait until it runs."""

from collections.abc import Callable
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from pdloop import checks
from pdloop.cli.options import Int, Key, Text, Url, flag
from pdloop.client.address import base_url, clean_key
from stage.api import SetupError

_Number = TypeVar("_Number", int, float)

_FILE = typer.Argument(metavar="FILE", help="Plain text, or a .jsonl file of prompts or chats.")
_WINDOW = 2048


def sweep(
    url: Url,
    file: Annotated[Path, _FILE],
    max_loss: Annotated[str, flag("PERCENT", "How far perplexity may rise.", 1)] = "1",
    depths: Annotated[Text, flag("N,N...", "Values of max_loops.", "up to 8")] = None,
    thresholds: Annotated[Text, flag("X,X...", "Values of exit_threshold.", "5 of them")] = None,
    max_tokens: Annotated[Int, flag("N", "Score only the first N tokens.")] = None,
    window: Annotated[int, flag("N", "The most tokens of context.", _WINDOW)] = _WINDOW,
    streams: Annotated[int, flag("N", "Streams to time side by side.", 1)] = 1,
    output_len: Annotated[int, flag("N", "Tokens in each of them.", 32)] = 32,
    output: Annotated[Path | None, flag("FILE", "The result as JSON.", "sweep-TIME.json")] = None,
    plot: Annotated[Path | None, flag("IMAGE", "The plot.", "beside the JSON")] = None,
    api_key: Key = None,
) -> None:
    """Measure a looped model's quality and speed at each depth, on your own text."""
    started = datetime.now().astimezone()
    loss = _number("max_loss", max_loss.removesuffix("%"), float)
    checks.at_least(0, max_loss=loss)
    checks.at_least(1, max_tokens=max_tokens, streams=streams)
    checks.at_least(2, window=window, output_len=output_len)
    depth_list = _numbers("depths", depths, int)
    threshold_list = _numbers("thresholds", thresholds, float)
    output = output or Path(f"sweep-{started:%Y%m%d-%H%M%S}.json")
    checks.writable(output)
    checks.image(plot := plot or output.with_suffix(".png"))
    if len({path.resolve() for path in (file, output, plot)}) < 3:
        raise SetupError(
            f"the text {file}, the result {output} and the plot {plot} must be different files"
        )

    from pdloop.client.blocking import BlockingClient
    from pdloop.sweep import report, runner
    from pdloop.sweep.result import SweepResult
    from pdloop.sweep.server import Server
    from pdloop.sweep.texts import read_texts
    from pdloop.sweep.windows import cut_windows

    texts = read_texts(file)
    with closing(BlockingClient(url := base_url(url), clean_key(api_key))) as client:
        server = Server(client)
        settings = runner.choose_settings(server, depth_list, threshold_list)
        if output_len >= (context := server.max_model_len):
            raise SetupError(f"--output-len must be below the context of {context} tokens")
        if not (windows := list(cut_windows(server, texts, min(window, context), max_tokens))):
            raise SetupError(f"{file} has nothing to score; that takes two tokens or more")
        rows = runner.measure(server, windows, settings, streams, output_len)
    result = SweepResult(
        started=started.isoformat(timespec="seconds"),
        url=url,
        model=server.model,
        exit_mode=server.exit_mode,
        text=file.name.encode(errors="replace").decode(),
        scored_tokens=sum(len(each.tokens) - each.first for each in windows),
        windows=len(windows),
        streams=streams,
        output_len=output_len,
        max_loss=loss / 100,
        rows=rows,
    )
    try:
        checks.save(result, output)
        report.plot(result, plot)
        typer.echo(f"wrote {output} and {plot}", err=True)
    finally:  # neither a full disk nor a closed pipe may cost both the files and the report
        typer.echo(report.report(result))


def _numbers(name: str, given: str | None, kind: Callable[[str], _Number]) -> list[_Number] | None:
    if given is None:
        return None
    return [_number(name, word, kind) for word in given.replace(",", " ").split()]


def _number(name: str, word: str, kind: Callable[[str], _Number]) -> _Number:
    try:
        return kind(word)
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise SetupError(f"{checks.flag(name)} has {word!r}, which is not {wanted}") from None
