"""Command lines, as vLLM's documentation and recipes write them."""

import runpy
import shlex

import pytest
import typer
import yaml

from pd import cluster, config
from pd.config import vllm
from pdloop.cli import app as commands
from stage.api import SetupError
from tests.support import ROOT


@pytest.fixture
def parse(monkeypatch):
    """Return the settings that a command line would be served with."""
    served = []
    monkeypatch.setattr(cluster, "serve", lambda settings, *_: served.append(settings))
    monkeypatch.setattr(commands, "set_up_logging", lambda _: None)
    monkeypatch.delenv("PDLOOP_API_KEY", raising=False)

    def parse(line):
        typer.main.get_command(commands.app)(["serve", *shlex.split(line)], standalone_mode=False)
        return served.pop()

    return parse


@pytest.mark.parametrize(
    ("line", "settings", "notes"),
    [
        ("m --host 0.0.0.0 --max-model-len 4000", {"host": "0.0.0.0", "max_model_len": 4000}, 0),
        (
            "--model m --dtype half --max_model_len=8k",
            {"dtype": "float16", "max_model_len": 8000},
            0,
        ),
        ("m --dtype float --max-model-len 32K", {"dtype": "float32", "max_model_len": 32768}, 0),
        (
            "m --max-num-batched-tokens 25.6k --max-model-len -1",
            {"max_num_batched_tokens": 25600},
            0,
        ),
        ("--trust-remote-code m -q awq --no-enforce-eager -O3", {}, 4),
        (
            "m --trust-remote-code -pp 1 --disable-log-requests --swap-space 32 "
            "--distributed-executor-backend mp --no-enable-prefix-caching "
            "--gpu-memory-utilization 0.8",
            {"enable_prefix_caching": False, "gpu_memory_utilization": 0.8},
            5,
        ),
        (
            "m --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder",
            {"reasoning_parser": "qwen3", "tool_call_parser": "qwen3_coder"},
            1,
        ),
        (
            "m --limit-mm-per-prompt.image 0 --cudagraph-capture-sizes 1 2 4 --seed 0",
            {"language_model_only": True},
            2,
        ),
        ("m -tp 4 --prefill_tp=2", {"tensor_parallel_size": 4, "prefill_tp": 2}, 0),
        (
            "m --kv-offloading-size 4.5 --kv-offloading-backend native --cpu-offload-gb 0 "
            "--disable-hybrid-kv-cache-manager --kv-disk-path /kv --kv_disk_size=100",
            {"kv_offloading_size": 4.5, "kv_disk_path": "/kv", "kv_disk_size": 100},
            3,
        ),
        (
            """m -sc '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""",
            {"speculate": 2, "stage": {"proposer": "mtp"}},
            0,
        ),
        (
            """m --speculative-config '{"method": "ngram", "num_speculative_tokens": 5, """
            """"prompt_lookup_max": 4}'""",
            {"speculate": 5, "stage": {"proposer": "lookup"}},
            1,
        ),
        ("--api-key k m", {"api_key": "k"}, 0),
        ("--api-key a --api-key b m", {"api_key": ["a", "b"]}, 0),
        ("m --api-key a b --port 1", {"api_key": ["a", "b"], "port": 1}, 0),
        ("--served-model-name a b --model=m", {"served_model_name": ["a", "b"]}, 0),
        ("--api-key -k -- m", {"api_key": "-k"}, 0),
        ("m --set stage.max_scan=3", {"stage": {"max_scan": 3}}, 0),
        (
            """m --allowed-origins '["https://A.org/", "http://[::1]"]' https://b.org:443""",
            {"allowed_origins": ["https://a.org", "http://[::1]", "https://b.org"]},
            0,
        ),
    ],
)
def test_a_command_line_means_what_it_does_in_vllm(parse, caplog, line, settings, notes):
    assert parse(line) == config.load(None, {"model": "m"} | settings)
    assert len(caplog.records) == notes


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m -pp 2", "--pipeline-parallel-size is not supported as '2': --tensor-parallel-size N"),
        ("m --data-parallel-size 4", "--both N"),
        ("m --rope-scaling '{}'", "--hf-overrides"),
        ("m --hf-token secret", "^(?!.*secret).*HF_TOKEN"),
        ("m --lora-modules a", "NAME=PATH"),
        ("m --lora-modules a=b --no-enable-lora", "needs adapters"),
        (
            "m --max-model-length 5",
            "unknown option --max-model-length; the nearest is --max-model-len,",
        ),
        ("m --watermark 0.1", "the nearest is --set stage.watermark="),
        ("m --hf-overrides.rope_theta 1", "one JSON object"),
        ("m --max-model-len 1.0005k", "max_model_len cannot be '1.0005k'"),
        ("m --allowed-origins a.org", "like https://example.org"),
        ("m --allowed-origins [a]", "no JSON list"),
        ("--api-key a secret m", "^(?!.*secret).*2 models are given"),
        ("m --config a.yaml --config b.yaml", "--config is given twice"),
        ("m --set api_key:secret", "^--set api_key has no value"),
        ("m --api-key '${KEY}'", "not expanded.* PDLOOP_API_KEY"),
        ("m --tenants x", "the nearest is --set tenants="),
        ("m --port", "--port needs a value"),
        ("m --api-key --port 8000", "--api-key needs a value"),
        ("m --served-model-name --trust_remote_code", "--served-model-name needs a value"),
        ("m --pipeline-parallel 1", "the nearest is --pipeline-parallel-size,"),
        ("m --numa-bind", "nothing like it"),
        ("m --kv-offloading-backend lmcache", "as 'lmcache': --kv-offloading-size.*--kv-disk-path"),
        ("m --kv-transfer-config '{}'", "--prefill N.*--kv-offloading-size.*--kv-disk-path"),
        ("m --cpu-offload-gb 4", "--cpu-offload-gb is not supported as '4': weights stay"),
        ("m --offload-backend uva", "--offload-backend is not supported as 'uva': weights stay"),
    ],
)
def test_any_other_flag_is_refused_with_our_nearest_equivalent(parse, line, message):
    with pytest.raises(SetupError, match=message):
        parse(line)


def test_a_config_file_takes_the_same_spellings(parse, tmp_path, caplog):
    theirs = {"kv-cache-dtype": "fp8_e4m3", "async-scheduling": True, "pipeline-parallel-size": 1}
    theirs |= {"no-enable-prefix-caching": True, "max-num-batched-tokens": "8K"}
    theirs |= {"compilation-config": {"level": 3}, "served-model-name": ["a", 3.5]}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(theirs))
    ours = "--kv-cache-dtype fp8 --no-enable-prefix-caching --max-num-batched-tokens 8192"
    assert parse(f"m --config {tmp_path}/c.yaml") == parse(f"m {ours} --served-model-name a 3.5")
    assert len(caplog.records) == 3


def test_the_table_shadows_no_setting_and_the_manual_shows_it():
    assert vllm.OPTIONS.keys().isdisjoint(config.SETTINGS)
    script = runpy.run_path(ROOT / "scripts/write_from_vllm.py")
    assert script["PAGE"].read_text() == script["render"]()
