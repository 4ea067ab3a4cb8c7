"""What becomes of vLLM's options and values that pdloop does not have under the same names.

This table also makes those of docs/from-vllm.md.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from stage.api import SetupError

Note = Callable[[str], None]  # takes a line for the log

ANY = None
SHORT_FLAGS = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "-O": "--optimization-level",
}


@dataclass(frozen=True)
class Row:
    options: str  # as config keys with spaces between; a ! marks a switch, which takes no value
    accepted: tuple[str, ...] | None  # the values that change nothing here, or `ANY`
    instead: str  # what pdloop does, or its nearest equivalent

    @property
    def names(self) -> list[str]:
        return self.options.replace("!", "").split()


_NONE, _OFF = (), ("false",)
_TIERS = "--kv-offloading-size caches KV in host memory, and --kv-disk-path on a disk"
_WEIGHTS_STAY = "weights stay on the device; --quantization makes them smaller"
ROWS = (
    Row("trust_remote_code! code_revision", ANY, "no code from a checkpoint is ever run"),
    Row(
        "enable_chunked_prefill! long_prefill_token_threshold max_num_partial_prefills",
        ANY,
        "prompts are always cut into chunks of --max-num-batched-tokens",
    ),
    Row("enable_auto_tool_choice!", ANY, "tools can always be called"),
    Row("enable_reasoning!", ANY, "reasoning is split from each chat by default"),
    Row(
        "enable_prompt_tokens_details! enable_request_id_headers! enable_tokenizer_info_endpoint!",
        ANY,
        "that is always on",
    ),
    Row(
        "disable_log_requests! enable_log_requests! disable_log_stats! max_log_len "
        "disable_uvicorn_access_log! disable_access_log_for_endpoints uvicorn_log_level "
        "use_tqdm_on_load!",
        ANY,
        "each request gets one line without its text, which --log-level warning turns off",
    ),
    Row(
        "enforce_eager! compilation_config optimization_level performance_mode "
        "cudagraph_capture_sizes cuda_graph_sizes max_cudagraph_capture_size "
        "max_seq_len_to_capture attention_backend moe_backend disable_cascade_attn! "
        "disable_custom_all_reduce! async_scheduling! num_scheduler_steps stream_interval "
        "disable_frontend_multiprocessing! use_v2_block_manager! max_parallel_loading_workers "
        "safetensors_load_strategy",
        ANY,
        "pdloop chooses its own kernels, graphs and steps",
    ),
    Row("block_size prefix_caching_hash_algo", ANY, "a page has 16 tokens, and a SHA-256 hash"),
    Row(
        "swap_space",
        ANY,
        "--set stage.swap_space gives it as a share of the KV pool, "
        "and --kv-offloading-size caches prefixes in host memory",
    ),
    Row("disable_hybrid_kv_cache_manager!", ANY, "every tier of the cache works with windows"),
    Row("seed", ANY, "a request's own seed makes it repeatable"),
    Row(
        "scheduling_policy",
        ANY,
        "requests run by their priority, and then short prompts first; "
        "--set stage.shortest_first=0 keeps the order of arrival",
    ),
    Row("max_logprobs", tuple(map(str, range(21))), "a request may ask for up to 20"),
    Row("guided_decoding_backend", ANY, "llguidance makes all structured output"),
    Row(
        "chat_template_content_format",
        ANY,
        "a template gets a list of parts only for images, or if it needs one",
    ),
    Row(
        "mm_processor_cache_gb mm_processor_cache_type disable_mm_preprocessor_cache!",
        ANY,
        "--set router.image_cache_bytes sizes the cache of decoded images",
    ),
    Row(
        "mm_encoder_tp_mode mm_encoder_attn_backend skip_mm_profiling! interleave_mm_strings!",
        ANY,
        "each rank runs the whole tower, and images keep their places among a turn's texts",
    ),
    Row("allowed_local_media_path", _NONE, "no file is ever read; send images as data URLs"),
    Row("media_io_kwargs video_pruning_rate", _NONE, "only images are taken, and put on white"),
    Row("enable_mm_embeds!", _OFF, "send the images themselves"),
    Row("disable_fastapi_docs!", ANY, "there is no such page, only /openapi.json"),
    Row("allowed_methods allowed_headers", ANY, "--allowed-origins allows them all"),
    Row("pipeline_parallel_size", ("1",), "--tensor-parallel-size N splits a model over N devices"),
    Row("data_parallel_size", ("1",), "--both N starts N replicas, behind one port"),
    Row("enable_expert_parallel!", ANY, "each rank holds a slice of every expert"),
    Row("api_server_count", ("1",), "--routers N starts several routers"),
    Row("distributed_executor_backend", ("mp", "uni"), "--ray auto starts workers through Ray"),
    Row("nnodes", ("1",), "--ray auto spreads the workers over a Ray cluster"),
    Row(
        "kv_transfer_config",
        _NONE,
        f"--prefill N and --decode N set up the transfers of KV; {_TIERS}",
    ),
    Row("kv_offloading_backend", ("native",), _TIERS),
    Row(
        "speculative_model num_speculative_tokens",
        _NONE,
        "--speculate K drafts from an MTP layer, a looped model's first loops or the text",
    ),
    Row("rope_scaling rope_theta", _NONE, "--hf-overrides takes it as a key of config.json"),
    Row("kv_cache_memory_bytes num_gpu_blocks_override", _NONE, "--kv-tokens sizes the KV pool"),
    Row("cpu_offload_gb offload_group_size", ("0",), _WEIGHTS_STAY),
    Row("offload_backend", ("auto",), _WEIGHTS_STAY),
    Row("cpu_offload_params offload_num_in_group offload_prefetch_step", _NONE, _WEIGHTS_STAY),
    Row("task runner convert", ("auto", "generate", "none"), "pdloop only generates text"),
    Row("model_impl", ("auto", "vllm"), "each family has one implementation"),
    Row(
        "tokenizer tokenizer_revision hf_config_path",
        _NONE,
        "these files are read from the model's folder, so put them there",
    ),
    Row("tokenizer_mode config_format", ("auto", "hf"), "only Hugging Face's files are read"),
    Row("generation_config", ("auto",), "the model's own file gives the defaults of sampling"),
    Row(
        "override_generation_config default_chat_template_kwargs",
        _NONE,
        "send those values in each request, as fields or as chat_template_kwargs",
    ),
    Row("return_tokens_as_token_ids!", _OFF, "send the field of that name in each request"),
    Row("enable_force_include_usage!", _OFF, "send stream_options.include_usage in each request"),
    Row("response_role", ("assistant",), "a reply's role is assistant"),
    Row("download_dir", _NONE, "set the variable HF_HUB_CACHE"),
    Row("hf_token", _NONE, "set the variable HF_TOKEN"),
    Row(
        "max_cpu_loras lora_dtype fully_sharded_loras! lora_extra_vocab_size",
        ANY,
        "every loaded adapter stays in host memory, in 16 bits and split among the ranks",
    ),
    Row("shutdown_timeout", _NONE, "use --set cluster.drain_timeout_s"),
    Row("sse_keep_alive_interval", _NONE, "use --set router.sse_keep_alive_s"),
    Row("max_num_queued_reqs", _NONE, "use --set router.max_waiting"),
    Row("max_num_queued_tokens", _NONE, "use --set router.max_waiting_tokens"),
    Row("allow_credentials!", _OFF, "--allowed-origins lets pages send a key, but no cookie"),
    Row("uds root_path ssl_ca_certs middleware", _NONE, "put a proxy in front for that"),
)
OPTIONS = {name: row for row in ROWS for name in row.names}
SWITCHES = {name[:-1] for row in ROWS for name in row.options.split() if name.endswith("!")}

# vLLM's values of the options that we share. None is our default.
_IN_CHECKPOINT = (
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "modelopt"),
    *("modelopt_fp4", "modelopt_mixed", "mxfp4"),
)
VALUES: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "load_format": {"safetensors": "auto"},
    "max_model_len": {"auto": None, "-1": None},
    "quantization": dict.fromkeys(_IN_CHECKPOINT),
}


_LIMIT = re.compile(r"(\w+)\s*=\s*(\d+)")  # as older releases of vLLM wrote limits
_LOOKUP_KEYS = "prompt_lookup_min", "prompt_lookup_max"


def read_speculation(value: Any, place: str, note: Note) -> dict[str, Any]:
    """Return the settings that vLLM's `speculative_config` stands for, or raise `SetupError`."""
    example = '{"method": "mtp", "num_speculative_tokens": 2}'
    try:
        given = dict(json.loads(value) if isinstance(value, str) else value)
    except (ValueError, TypeError):
        raise SetupError(f"{place} is no JSON object; write it as in '{example}'") from None
    given = {key: own for key, own in given.items() if own is not None}
    if "method" not in given:
        raise SetupError(f"{place} needs a method, mtp or ngram, as in '{example}'")
    method, drafts = str(given.pop("method")), given.pop("num_speculative_tokens", None)
    if method != "ngram" and method.rpartition("_")[2] != "mtp":  # as in `deepseek_mtp`
        raise SetupError(f"{place} has the method {method[:40]}; only mtp and ngram are supported")
    for key in given:
        if key not in _LOOKUP_KEYS:
            raise SetupError(f"{place} has {key!s:.40}, which is not supported; leave it out")
        note(f"{key} in {place} changes nothing here: the longest recent match is used")
    if drafts is None:
        raise SetupError(f"{place} needs num_speculative_tokens, as in '{example}'")
    return {"speculate": drafts, "stage.proposer": "lookup" if method == "ngram" else "mtp"}


def read_media_limits(value: Any, place: str, note: Note) -> dict[str, Any]:
    """Return the settings that `limit_mm_per_prompt` stands for. No other medium is ever taken."""
    try:
        if isinstance(value, str):
            is_json = value.lstrip().startswith("{")
            value = json.loads(value) if is_json else dict(_LIMIT.findall(value)) or None
        count = value.get("image")
        count = count.get("count") if isinstance(count, dict) else count
    except (ValueError, AttributeError):
        raise SetupError(
            f"""{place} is no JSON object; write it as in '{{"image": 8}}'"""
        ) from None
    return {"language_model_only": True} if str(count) == "0" else {"router.max_images": count}


def read_adapters(value: Any, place: str) -> tuple[str, ...]:
    """Return NAME=PATH for each adapter: of that form, a JSON object, or a pair of a mapping."""
    if isinstance(value, dict) and not {"name", "path"} <= value.keys():
        value = [{"name": name, "path": path} for name, path in value.items()]
    adapters = []
    for given in value if isinstance(value, list | tuple) else [value]:
        try:
            if isinstance(given, str) and not given.lstrip().startswith("{"):
                name, path = given.split("=", 1)
            else:
                fields = json.loads(given) if isinstance(given, str) else given
                name, path = fields["name"], fields["path"]
        except (ValueError, KeyError, TypeError):
            name = path = ""
        if not (name and path) or "=" in str(name) or isinstance(path, dict | list):
            raise SetupError(f"{place} cannot be {given!r:.200}; write each adapter as NAME=PATH")
        adapters.append(f"{name}={path}")
    return tuple(adapters)


def _read_one_limit(medium: str, count: Any, place: str, note: Note) -> dict[str, Any]:
    return read_media_limits({medium: count}, place, note)


# Each of these options stands for some of our settings.
TRANSLATED: dict[str, Callable[[Any, str, Note], dict[str, Any]]] = {
    "speculative_config": read_speculation,
    "limit_mm_per_prompt": read_media_limits,
}
TRANSLATED |= {
    f"limit_mm_per_prompt.{medium}": partial(_read_one_limit, medium)
    for medium in ("image", "video", "audio")
}
NAMES = {*OPTIONS, *TRANSLATED}


def check(name: str, value: Any, place: str) -> str:
    """Return the log's line for an option that changes nothing here, or raise `SetupError`."""
    row, text = OPTIONS[name], str(value).lower()
    if row.accepted is ANY or text in row.accepted:
        return f"{place} is one of vLLM's options, and changes nothing here: {row.instead}"
    # The value is shown only where it is the fault, since it may be a secret.
    given = f" as {text[:40]!r}" if row.accepted and name not in SWITCHES else ""
    raise SetupError(f"{place} is not supported{given}: {row.instead}")
