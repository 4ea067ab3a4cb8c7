"""The commands and their flags."""

import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from pd import config
from pdloop.cli.bench import bench
from pdloop.client.address import base_url, clean_key
from pdloop.progress import StartupProgress, set_up_logging
from stage.api import SetupError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _count(text: str) -> Any:
    return typer.Option(metavar="N", help=text, show_default="as now", min=0)


def _flag(metavar: str, text: str, default: str | bool = False) -> Any:
    """Declare a flag as text with no real default, since `pd.config` checks and fills them all."""
    return typer.Option(metavar=metavar, help=text, show_default=default)


Text = str | None
Url = Annotated[str, typer.Argument(metavar="URL", help="The server.")]
Key = Annotated[Text, typer.Option(metavar="KEY", help="The API key.", envvar="PDLOOP_API_KEY")]
_LOCAL_URL = "http://127.0.0.1:8000"
_DEFAULTS = {name: str(setting.default) for name, (_, setting) in config.SETTINGS.items()}
Model = Annotated[Text, typer.Argument(help="A hub id or folder.", show_default=_DEFAULTS["model"])]
ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="YAML settings.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Any other setting.")
]


@app.callback()
def pdloop() -> None:
    """Serve language models from separate prefill and decode workers."""


@app.command("precompile", help="Compile and tune the kernels for `serve` with the same options.")
@app.command()
def serve(
    context: typer.Context,
    model: Model = None,
    file: ConfigFile = None,
    prefill: Annotated[Text, _flag("N", "Prefill workers.", "1, or 0 beside another count")] = None,
    decode: Annotated[Text, _flag("N", "Decode workers.", "1, or 0 beside another count")] = None,
    both: Annotated[Text, _flag("N", "Workers that run requests whole.", "0")] = None,
    host: Annotated[Text, _flag("HOST", "Where to listen.", _DEFAULTS["host"])] = None,
    port: Annotated[Text, _flag("PORT", "0 takes any free port.", _DEFAULTS["port"])] = None,
    api_key: Annotated[Text, _flag("KEY", "What clients must send; or set PDLOOP_API_KEY.")] = None,
    ray: Annotated[Text, _flag("WHERE", "Launch through Ray: local, auto or HOST:PORT.")] = None,
    device: Annotated[Text, _flag("NAME", "auto, cpu or cuda.", "auto")] = None,
    dtype: Annotated[Text, _flag("NAME", "auto, float32, bfloat16 or float16.", "auto")] = None,
    quantization: Annotated[Text, _flag("NAME", "int8 or fp8: round weights at load.")] = None,
    kv_cache_dtype: Annotated[Text, _flag("NAME", "auto, int8 or fp8.", "auto")] = None,
    load_format: Annotated[Text, _flag("NAME", "auto, or dummy: random weights.", "auto")] = None,
    hf_overrides: Annotated[Text, _flag("JSON", "Keys that replace those of config.json.")] = None,
    max_model_len: Annotated[Text, _flag("N", "Most prompt plus output.", "the model's")] = None,
    kv_tokens: Annotated[Text, _flag("N", "Size of each KV pool.", "from free memory")] = None,
    gpu_memory_utilization: Annotated[
        Text, _flag("SHARE", "The share of memory to use.", _DEFAULTS["gpu_memory_utilization"])
    ] = None,
    placement: Annotated[Text, _flag("NAME", "split or adaptive.", "split")] = None,
    policy: Annotated[
        Text, _flag("NAME", "refill, no-refill, split-prefill or mixed.", _DEFAULTS["policy"])
    ] = None,
    speculate: Annotated[Text, _flag("K", "Most drafts a round, for looped models.", "0")] = None,
    loops: Annotated[Text, _flag("R", "Full depth, for prompts too.", "the model's")] = None,
    enable_prefix_caching: Annotated[
        bool | None, typer.Option(help="Reuse the KV of known prefixes.", show_default="on")
    ] = None,
    served_model_name: Annotated[Text, _flag("NAME", "The name in the API.", "MODEL")] = None,
    revision: Annotated[Text, _flag("REF", "A branch, tag or commit on the hub.")] = None,
    chat_template: Annotated[Text, _flag("FILE", "Jinja, or a file of it.", "the model's")] = None,
    tool_call_parser: Annotated[
        Text, _flag("NAME", "hermes, qwen3_xml, llama3_json or mistral.", "from the template")
    ] = None,
    reasoning_parser: Annotated[
        Text, _flag("NAME", "qwen3 or deepseek_r1: split reasoning from plain chats too.")
    ] = None,
    max_num_seqs: Annotated[
        Text, _flag("N", "Most requests that a worker runs at once.", _DEFAULTS["max_num_seqs"])
    ] = None,
    max_num_batched_tokens: Annotated[
        Text, _flag("N", "Most tokens in a batch.", "256, or 2048 on a GPU")
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Start a router and its workers, and serve the OpenAI API until Ctrl-C."""
    flags = {name: context.params[name] for name in config.FLAGS}
    settings = config.load(file, flags, assignments or ())
    from pd import cluster  # --help and a bad setting need not wait for the HTTP stack

    with StartupProgress() as progress:
        if context.info_name == "precompile":
            cluster.precompile(settings, progress.step, progress.precompiled)
        else:
            cluster.serve(settings, progress.step, progress.ready)


@app.command()
def chat(
    url: Url = _LOCAL_URL,
    system: Annotated[Text, _flag("TEXT", "A system message.")] = None,
    temperature: Annotated[float | None, _flag("T", "0 is greedy.", "the model's")] = None,
    max_tokens: Annotated[int | None, _flag("N", "Most tokens in a reply.")] = None,
    reasoning_effort: Annotated[Text, _flag("NAME", "none, low, high...", "the model's")] = None,
    api_key: Key = None,
) -> None:
    """Talk to a running server in the terminal."""
    from pdloop.cli.chat import Conversation
    from pdloop.client.blocking import BlockingClient

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with closing(BlockingClient(base_url(url), clean_key(api_key))) as client:
        fields = {"temperature": temperature, "max_tokens": max_tokens, "separate_reasoning": True}
        Conversation(client, system, fields | {"reasoning_effort": reasoning_effort}).run()


@app.command()
def scale(
    url: Url = _LOCAL_URL,
    prefill: Annotated[int | None, _count("Prefill workers.")] = None,
    decode: Annotated[int | None, _count("Decode workers.")] = None,
    both: Annotated[int | None, _count("Workers that run requests whole.")] = None,
    api_key: Key = None,
) -> None:
    """Change a running cluster's workers, and wait until it has the new shape."""
    from pdloop.cli.scale import scale_cluster

    scale_cluster(base_url(url), clean_key(api_key), prefill=prefill, decode=decode, both=both)


app.command()(bench)


def run() -> None:
    # Until the cluster takes over the signals, all that is started ends with this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    set_up_logging()
    try:
        app()
    except SetupError as error:
        sys.exit(f"pdloop: {error}")
