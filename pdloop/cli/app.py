"""The commands and their flags."""

import logging
import signal
import sys
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from pd import config
from pd.logs import LogSettings, set_up_logging
from pdloop.cli.arguments import VLLM_OPTIONS, ServeCommand
from pdloop.cli.bench import bench
from pdloop.cli.options import Key, Text, Texts, Url, flag
from pdloop.cli.sweep import sweep
from pdloop.client.address import base_url, clean_key
from pdloop.progress import StartupProgress
from stage.api import SetupError

log = logging.getLogger(__name__)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _count(text: str) -> Any:
    return typer.Option(metavar="N", help=text, show_default="as now", min=0)


_LOCAL_URL = "http://127.0.0.1:8000"
_DEFAULTS = {name: str(setting.default) for name, (_, setting) in config.SETTINGS.items()}
Model = Annotated[
    Text, typer.Argument(help="A hub id or folder; also --model.", show_default=_DEFAULTS["model"])
]
ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="YAML settings.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Any other setting.")
]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"pdloop {version('pdloop')}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", help="Show the version.", callback=_show_version, is_eager=True
)


@app.callback()
def pdloop(_: Annotated[bool, _VERSION] = False) -> None:
    """Serve language models from separate prefill and decode workers."""


@app.command(
    "precompile",
    cls=ServeCommand,
    help="Compile and tune the kernels for `serve` with the same options.",
)
@app.command(
    "run-batch", cls=ServeCommand, help="Answer a file of requests, with the options of `serve`."
)
@app.command(cls=ServeCommand)
def serve(
    context: typer.Context,
    model: Model = None,
    input_file: Annotated[
        Path | None, typer.Option("-i", "--input-file", metavar="FILE", help="A batch, in JSONL.")
    ] = None,
    output_file: Annotated[
        Path | None, typer.Option("-o", "--output-file", metavar="FILE", help="For its results.")
    ] = None,
    file: ConfigFile = None,
    prefill: Annotated[Text, flag("N", "Prefill workers.", "1, or 0 beside another count")] = None,
    decode: Annotated[Text, flag("N", "Decode workers.", "1, or 0 beside another count")] = None,
    both: Annotated[Text, flag("N", "Workers that run requests whole.", "0")] = None,
    auto_roles: Annotated[
        bool | None,
        typer.Option(help="Move workers to the role that is short.", show_default="off"),
    ] = None,
    routers: Annotated[Text, flag("N", "Router processes that share the port.", "1")] = None,
    tensor_parallel_size: Annotated[Text, flag("N", "Ranks in each worker; also -tp.", "1")] = None,
    prefill_tp: Annotated[Text, flag("N", "Ranks in a prefill worker.", "as -tp")] = None,
    decode_tp: Annotated[Text, flag("N", "Ranks in a decode worker.", "as -tp")] = None,
    host: Annotated[Text, flag("HOST", "Where to listen.", _DEFAULTS["host"])] = None,
    port: Annotated[Text, flag("PORT", "0 takes any free port.", _DEFAULTS["port"])] = None,
    api_key: Annotated[Texts, flag("KEY...", "What clients send; or set PDLOOP_API_KEY.")] = None,
    admin_key: Annotated[
        Text, flag("KEY", "For changing the running cluster; or set PDLOOP_ADMIN_KEY.")
    ] = None,
    allowed_origins: Annotated[Texts, flag("URL...", "Web pages that may call the API.")] = None,
    ssl_certfile: Annotated[Text, flag("FILE", "Serve HTTPS with this PEM certificate.")] = None,
    ssl_keyfile: Annotated[Text, flag("FILE", "Its key.", "the certificate's file")] = None,
    log_level: Annotated[Text, flag("NAME", "debug, info, warning or error.", "info")] = None,
    log_format: Annotated[Text, flag("NAME", "text or json.", "text")] = None,
    metrics_prefix: Annotated[
        Text, flag("TEXT", "Of the metrics' names; vllm: suits gateways.", "pdloop_")
    ] = None,
    otlp_traces_endpoint: Annotated[Text, flag("URL", "A collector of OpenTelemetry.")] = None,
    ray: Annotated[Text, flag("WHERE", "Launch through Ray: local, auto or HOST:PORT.")] = None,
    device: Annotated[Text, flag("NAME", "auto, cpu or cuda.", "auto")] = None,
    dtype: Annotated[Text, flag("NAME", "auto, float32, bfloat16 or float16.", "auto")] = None,
    quantization: Annotated[Text, flag("NAME", "int8 or fp8: round weights at load.")] = None,
    kv_cache_dtype: Annotated[Text, flag("NAME", "auto, int8 or fp8.", "auto")] = None,
    load_format: Annotated[Text, flag("NAME", "auto, or dummy: random weights.", "auto")] = None,
    hf_overrides: Annotated[Text, flag("JSON", "Keys that replace those of config.json.")] = None,
    language_model_only: Annotated[
        bool | None, typer.Option(help="Load no tower, and refuse images.", show_default="off")
    ] = None,
    mm_processor_kwargs: Annotated[
        Text, flag("JSON", "Keys that replace those of preprocessor_config.json.")
    ] = None,
    allowed_media_domains: Annotated[
        Texts, flag("HOST...", "Hosts from which images may be fetched.", "none")
    ] = None,
    logprobs_mode: Annotated[
        Text, flag("NAME", "raw_ or processed_, and then logprobs or logits.", "raw_logprobs")
    ] = None,
    enable_lora: Annotated[
        bool | None, typer.Option(help="Serve LoRA adapters beside the model.", show_default="off")
    ] = None,
    lora_modules: Annotated[Texts, flag("NAME=PATH...", "Adapters to load at the start.")] = None,
    max_loras: Annotated[
        Text, flag("N", "Most adapters that a worker runs at once.", _DEFAULTS["max_loras"])
    ] = None,
    max_lora_rank: Annotated[
        Text, flag("R", "The highest rank of an adapter.", _DEFAULTS["max_lora_rank"])
    ] = None,
    max_model_len: Annotated[Text, flag("N", "Most prompt plus output.", "the model's")] = None,
    kv_tokens: Annotated[Text, flag("N", "Size of each KV pool.", "from free memory")] = None,
    gpu_memory_utilization: Annotated[
        Text, flag("SHARE", "The share of memory to use.", _DEFAULTS["gpu_memory_utilization"])
    ] = None,
    placement: Annotated[Text, flag("NAME", "split or adaptive.", "split")] = None,
    policy: Annotated[
        Text, flag("NAME", "refill, no-refill, split-prefill or mixed.", _DEFAULTS["policy"])
    ] = None,
    speculate: Annotated[Text, flag("K", "The most tokens to draft ahead.", "0")] = None,
    loops: Annotated[Text, flag("R", "Full depth, for prompts too.", "the model's")] = None,
    enable_prefix_caching: Annotated[
        bool | None, typer.Option(help="Reuse the KV of known prefixes.", show_default="on")
    ] = None,
    kv_offloading_size: Annotated[
        Text, flag("GIB", "Host memory in which each worker caches KV.", "0")
    ] = None,
    kv_disk_path: Annotated[Text, flag("DIR", "A folder in which workers cache KV.")] = None,
    kv_disk_size: Annotated[
        Text, flag("GIB", "The most that the folder holds.", _DEFAULTS["kv_disk_size"])
    ] = None,
    served_model_name: Annotated[Texts, flag("NAME...", "The names in the API.", "MODEL")] = None,
    revision: Annotated[Text, flag("REF", "A branch, tag or commit on the hub.")] = None,
    chat_template: Annotated[Text, flag("FILE", "Jinja, or a file of it.", "the model's")] = None,
    tool_call_parser: Annotated[
        Text, flag("NAME", "The form of calls, such as hermes or openai.", "from the template")
    ] = None,
    reasoning_parser: Annotated[
        Text, flag("NAME", "The form of thoughts, such as qwen3.", "from the template")
    ] = None,
    max_num_seqs: Annotated[
        Text, flag("N", "Most requests that a worker runs at once.", _DEFAULTS["max_num_seqs"])
    ] = None,
    max_num_batched_tokens: Annotated[
        Text, flag("N", "Most tokens in a batch.", "256, or 2048 to 8192 on a GPU")
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Start routers and workers, and serve the OpenAI API until Ctrl-C."""
    # The flags are declared as text with no defaults, since `pd.config` checks and fills them all.
    given = {name: context.params[name] for name in config.FLAGS}
    flags = {
        name: value or None if name in config.LISTS else value for name, value in given.items()
    }
    if (is_batch := context.info_name == "run-batch") and not (input_file and output_file):
        raise SetupError("run-batch needs -i FILE for the requests, and -o FILE for the results")
    notes: list[str] = []
    settings = config.load(
        file, flags | context.meta[VLLM_OPTIONS], assignments or (), notes.append
    )
    if is_batch and not log_level and settings.cluster.log_level == "info":
        quiet = replace(settings.cluster, log_level="warning")  # or the log would bury the bar
        settings = replace(settings, cluster=quiet)
    set_up_logging(settings.cluster.logs)
    for note in notes:
        log.warning("%s", note)
    from pd import cluster  # --help and a bad setting need not wait for the HTTP stack

    try:
        with StartupProgress(settings.cluster.log_format) as progress:
            if input_file and output_file:
                from pdloop.cli.run_batch import run_batch

                run_batch(settings, input_file, output_file, progress)
            elif context.info_name == "precompile":
                cluster.precompile(settings, progress.step, progress.precompiled)
            else:
                cluster.serve(settings, progress.step, progress.ready)
    except SetupError as error:
        if settings.cluster.log_format == "text":
            raise
        log.critical("%s", error)
        raise typer.Exit(1) from None


@app.command()
def chat(
    url: Url = _LOCAL_URL,
    system: Annotated[Text, flag("TEXT", "A system message.")] = None,
    temperature: Annotated[float | None, flag("T", "0 is greedy.", "the model's")] = None,
    max_tokens: Annotated[int | None, flag("N", "Most tokens in a reply.")] = None,
    reasoning_effort: Annotated[Text, flag("NAME", "none, low, high...", "the model's")] = None,
    api_key: Key = None,
) -> None:
    """Talk to a running server in the terminal."""
    from pdloop.cli.chat import TerminalChat
    from pdloop.client.blocking import BlockingClient

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with closing(BlockingClient(base_url(url), clean_key(api_key))) as client:
        fields = {"temperature": temperature, "max_tokens": max_tokens}
        TerminalChat(client, system, fields | {"reasoning_effort": reasoning_effort}).run()


@app.command()
def scale(
    url: Url = _LOCAL_URL,
    prefill: Annotated[int | None, _count("Prefill workers.")] = None,
    decode: Annotated[int | None, _count("Decode workers.")] = None,
    both: Annotated[int | None, _count("Workers that run requests whole.")] = None,
    api_key: Key = None,
    admin_key: Annotated[
        Text, typer.Option(metavar="KEY", help="The admin key.", envvar="PDLOOP_ADMIN_KEY")
    ] = None,
) -> None:
    """Change a running cluster's workers, and wait until it has the new shape."""
    from pdloop.cli.scale import scale_cluster

    key = clean_key(admin_key or api_key)
    scale_cluster(base_url(url), key, prefill=prefill, decode=decode, both=both)


@app.command()
def explain(
    url: Url = _LOCAL_URL,
    seconds: Annotated[float, flag("S", "The period, which ends now.", 60)] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    api_key: Key = None,
) -> None:
    """Say where a running cluster's time goes, what it is short of, and what to try."""
    from pdloop.cli.explain import explain_cluster

    explain_cluster(base_url(url), clean_key(api_key), seconds, as_json)


app.command()(bench)
app.command()(sweep)


def run() -> None:
    # Until the cluster takes over the signals, all that is started ends with this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    set_up_logging(LogSettings("warning"))
    try:
        app()
    except SetupError as error:
        sys.exit(f"pdloop: {error}")
