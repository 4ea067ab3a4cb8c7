import json

import pytest
import yaml

from pd import config
from pd.host import resources
from stage.api import SetupError
from stage.cache.sizing import MemoryNeeds, fit_host
from tests.support import ROOT

EXAMPLES = sorted(ROOT.glob("configs/*.yaml"))


@pytest.fixture
def load(tmp_path):
    def load(text="", *assignments, **flags):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return config.load(tmp_path / "c.yaml", flags, assignments)

    return load


def counts(loaded):
    return loaded.cluster.prefill, loaded.cluster.decode, loaded.cluster.both


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_each_example_loads_with_the_values_that_it_gives(path):
    described = config.load(path, {}).describe()
    for key, value in yaml.safe_load(path.read_text()).items():
        assert described[key] == (described[key] | value if isinstance(value, dict) else value)


def test_flags_beat_set_which_beats_the_file(load):
    loaded = load("port: 1\nkv_tokens: 16\nhost: h", "port=2", "kv_tokens=32", port="3", host=None)
    assert (loaded.router.port, loaded.stage.kv_tokens, loaded.router.host) == (3, 32, "h")


def test_vllms_speculative_config_is_read_from_a_file(load):
    stage = load("speculative-config:\n  method: mtp\n  num_speculative_tokens: 3").stage
    assert (stage.speculate, stage.proposer) == (3, "mtp")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("mtp", "--speculative-config is no JSON object"),
        ('{"method": "eagle3", "num_speculative_tokens": 2}', "has the method eagle3; only mtp"),
        ('{"method": "mtp", "model": "m"}', "has model, which is not supported"),
        ('{"method": "mtp"}', "needs num_speculative_tokens"),
        ('{"method": "mtp", "num_speculative_tokens": 99}', "speculate cannot be 99"),
    ],
)
def test_a_speculative_config_that_cannot_be_followed_is_refused(load, given, message):
    with pytest.raises(SetupError, match=message):
        load(speculative_config=given)


def test_once_any_count_is_given_the_others_default_to_zero(load):
    assert counts(load()) == (1, 1, 0)
    assert counts(load(both="2")) == (0, 0, 2)
    assert counts(load("prefill: 2", decode="3")) == (2, 3, 0)


def test_the_described_settings_load_back_as_a_config_file(load):
    loaded = load("both: 2\nhandoff:\n  read_timeout_s: 2.5", "stage.kernels=reference")
    assert load(yaml.safe_dump(loaded.describe())) == loaded


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbfmax_model_len: 512\r\n",
        "max_model_len: 512".encode("utf-16"),
        "max-model-len: '512'\nhandoff:\nrevision: null",
    ],
)
def test_files_as_editors_save_them_read_the_same(load, text):
    assert load(text) == load(max_model_len=512)


@pytest.mark.parametrize("text", ["2,3,4", "[2, 3, 4]"])
def test_a_list_can_be_given_with_set(load, text):
    assert load("", f"stage.exit_trace={text}") == load("stage:\n  exit_trace: [2, 3, 4]")


@pytest.mark.parametrize("name", ["2024", "3.10", "012345", "2024-01-02"])
def test_a_name_that_yaml_takes_for_a_number_stays_as_it_is_written(load, name):
    assert load(f"served_model_name: {name}").router.served_model_name == name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_modle_len: 5", "unknown setting 'max_modle_len' .* the nearest is 'max_model_len'"),
        ("lease_timeout_s: 5", "the nearest is 'handoff.lease_timeout_s'"),
        ("router:\n  port: 5", "the nearest is 'port'"),
        ("handoff:\n  read_timeout: 5", "the nearest is 'handoff.read_timeout_s'"),
        ("dtype: int4", "dtype .* cannot be 'int4'.* 'bfloat16'"),
        ("port: 70000", "port .* less than or equal to 65535"),
        ("prefill: yes", "prefill .* valid integer"),
        ("prefill: 1.5", "prefill .* valid integer"),
        ("handoff:\n  read_timeout_s: inf", "finite"),
        ("prefill: 0", "no workers"),
        ("max-model-len: 9\nmax_model_len: 8", "max_model_len is given twice"),
        ("gpu-memory-utilization: 90", "gpu_memory_utilization .* less than or equal to 1"),
        ("api_key: two words", "^api_key in .*c.yaml must be visible ASCII with no spaces$"),
        ("api_key: []", "empty list"),
        ("- a", "holds no settings"),
        ("a: [", "not valid YAML"),
        ("api_key: secret: x", "^(?!.*secret: x).* not valid YAML.* line 1"),
        (b"a: \xff", "not valid YAML"),
    ],
)
def test_a_bad_file_is_one_line_that_names_the_cause(load, text, message):
    with pytest.raises(SetupError, match=message) as caught:
        load(text)
    assert "\n" not in str(caught.value)


def test_the_key_comes_from_a_flag_the_environment_or_the_file_and_is_never_shown(
    load, monkeypatch
):
    monkeypatch.setenv("PDLOOP_API_KEY", "")
    assert load("api-key: filed").router.api_key == "filed"
    monkeypatch.setenv("PDLOOP_API_KEY", "exported")
    assert load("api-key: filed").router.api_key == "exported"
    loaded = load("api-key: filed", api_key="flagged")
    assert loaded.router.api_key == "flagged"
    assert "flagged" not in f"{loaded} {loaded.describe()}"


@pytest.mark.parametrize(
    ("repeated", "once"),
    [
        (
            "router: {max_waiting: 5}\nport: 1\nrouter: {max_crashes: 9}\nrouter:",
            "port: 1\nrouter: {max_waiting: 5, max_crashes: 9}",
        ),
        ("api_key: a\napi_key: a\napi-key: a", "api_key: a"),
        (
            "hf_overrides: {a: {b: 1}}\nhf_overrides: {a: {c: 2}}",
            "hf_overrides: {a: {b: 1, c: 2}}",
        ),
        (
            "tenants: {x: {keys: a}}\ntenants: {y: {keys: b}}",
            "tenants: {x: {keys: [a]}, y: {keys: [b]}}",
        ),
        ("<<: [{port: 1, host: a}, {port: 2}]\nhost: b", "port: 1\nhost: b"),
    ],
)
def test_what_is_repeated_with_no_conflict_is_merged(load, repeated, once):
    assert load(repeated) == load(once) != load()


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("api_key: sk-a\n\napi_key: sk-b", "api_key"),
        ("api_key: sk-a\n\napi_key: null", "api_key"),
        ("api_key: sk-a\n\napi-key: sk-b", "api_key"),
        ("router: {max_waiting: 1}\nrouter:\n  max_waiting: 2", "router.max_waiting"),
        ("router.max_waiting: 1\nrouter:\n  max-waiting: 2", "router.max_waiting"),
        ("router: {max_waiting: 1}\n\nrouter: 2", "router"),
        ("enable_prefix_caching: on\n\nno_enable_prefix_caching: on", "enable_prefix_caching"),
        ("hf_overrides: {a: 1,\n\n  a: 2}", "hf_overrides.a"),
        ("tenants: {sk-a: x,\n\n  sk-a: y}", "a part of tenants"),
    ],
)
def test_a_key_with_two_values_is_refused_with_both_lines(load, text, name):
    with pytest.raises(SetupError, match=rf"^{name} is given twice in \S+, on lines 1 and 3; "):
        load(text)


@pytest.mark.parametrize("name", ["api_key", "admin-key", "tenants"])
def test_a_secret_that_is_blank_or_a_variable_is_refused_with_its_own_variable(load, name):
    variable = f"PDLOOP_{name.upper().replace('-', '_')}"
    unfilled = ["${K}", "'${K:-x}'", "sk-${K}", "$KEY", "$api_key", "$(cat k)", "'%K%'", "!env K"]
    for value in ["", "# later", "''", *unfilled, "{{ k }}", "[a, ${K}]"]:
        with pytest.raises(SetupError, match=variable):
            load(f"{name}: {value}")
    assert load(f"{name}: null") == load(f"{name}: ~") == load()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("api_key: [null]", "key 1 of api_key .* has no value"),
        ("api_key:\n- sk-a\n- ${K}", "key 2 of api_key .* PDLOOP_API_KEY"),
        ("revision:\n  api_key: sk-a", "revision .* cannot be a mapping"),
        ("api_key: off", "true or false"),
        ("api_key: *sk-a", "undefined alias"),
        ("api_key: !sk-a", "tag"),
        ("{api_key:sk-a}", "the nearest is 'api_key'"),
        ("api_key: &a [*a]", "contains itself"),
        ("admin_key: [sk-a, sk-b]", "one key"),
        ("tenants: {}", "has no value"),
        ("tenants: [sk-a]", "must be a mapping"),
        ("tenants: {sk-a: x}", "tenant 1 .* needs its keys"),
        ("tenants: {x: {keys: sk-a, sk-b}}", "a field other than keys"),
        ("tenants: {x: {keys: }}", "tenant 1's key list .* has no value.* PDLOOP_TENANTS"),
        ("tenants: {x: {keys: []}}", "empty list"),
        ("tenants: {x: {keys: [sk-a, $K]}}", "key 2 .* PDLOOP_TENANTS"),
        *(
            (f"tenants: {{x: {{keys: sk-a, weight: {bad}}}}}", "tenant 1 .* above 0.* weight")
            for bad in (0, "0.0", -1, ".nan", "true", "[1]", "''")
        ),
        ("tenants: {x: {keys: sk-a, max-waiting: 0}}", "from 1 on as its max_waiting"),
        ("tenants: {x: {keys: sk-a, max_running: 1.5}}", "from 1 on as its max_running"),
        ("tenants: {x: {keys: sk-a, min_priority: 0.5}}", "needs a whole number"),
        ("tenants: {key-1: {keys: sk-a}}", "reserved"),
        ("tenants: {'': {keys: sk-a}}", "needs a name"),
        ("api_key: sk-b\ntenants: {sk-b: {keys: sk-a}}", "name of tenant 1 is also a key"),
        (
            "tenants: {x: {keys: [sk-a, sk-b]}, y: {keys: sk-b}}",
            "key 2 of tenant 'x' is also key 1 of tenant 'y'",
        ),
    ],
)
def test_a_bad_key_or_tenant_is_refused_by_its_place_and_is_not_shown(load, text, message):
    with pytest.raises(SetupError, match=message) as caught:
        load(text)
    assert "sk-" not in str(caught.value)


def test_the_environment_may_hold_a_key_like_a_variable_but_no_placeholder(load, monkeypatch):
    monkeypatch.setenv("PDLOOP_API_KEY", "$ECRET")
    assert load().router.api_key == "$ECRET"
    monkeypatch.setenv("PDLOOP_API_KEY", "$(KEY)")
    with pytest.raises(SetupError, match="not expanded"):
        load()


def test_tenants_come_from_a_file_python_or_the_environment_and_are_never_shown(load, monkeypatch):
    tenants, others = {"team": {"keys": ["sk-b", "012"]}}, "api_key: [sk-a, sk-b, sk-c]\n"
    ways = [
        load(f"{others}tenants:\n  team:\n    keys: [sk-b, 012]"),
        load(others, tenants=tenants),
    ]
    monkeypatch.setenv("PDLOOP_TENANTS", json.dumps(tenants))
    for loaded in [*ways, load(others)]:
        expected = {"sk-a": "key-1", "sk-b": "team", "012": "team", "sk-c": "key-3"}
        assert loaded.router.tenant_by_key == expected
        assert "sk-" not in f"{loaded} {loaded.describe()} {loaded.router.tenants}"


def test_a_tenant_has_a_weight_and_limits(load):
    text = "api_key: sk-b\ntenants: {x: {keys: sk-a, weight: 2.5, max-running: 4, max_waiting: 9}}"
    settings = load(text).router
    assert (settings.tenants["x"].max_running, settings.tenants["x"].max_waiting) == (4, 9)
    assert settings.weights == {"x": 2.5, "key-1": 1, "": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("auto_roles: true\nboth: 2", "--auto-roles .* give --prefill and --decode"),
        ("auto_roles: true\ndecode_tp: 2", "--auto-roles .* --prefill-tp"),
        ("metrics_prefix: my-server", "a prefix should be like vllm:"),
        ("otlp_traces_endpoint: ftp://host", "a collector should be like"),
        ("lora_modules: [./poet]", "write each adapter as NAME=PATH"),
        ("lora_modules: [a=b]\nenable_lora: false", "--lora-modules needs adapters"),
    ],
)
def test_a_feature_that_cannot_work_as_given_is_refused_by_name(load, text, message):
    with pytest.raises(SetupError, match=message):
        load(text)


@pytest.mark.parametrize(
    "given", ["a=x=y", "[a=x=y]", "{a: x=y}", """'{"name": "a", "path": "x=y"}'"""]
)
def test_adapters_may_be_named_in_any_of_vllms_ways(load, given):
    loaded = load(f"lora_modules: {given}")
    assert loaded.cluster.lora_modules == ("a=x=y",) and loaded.stage.enable_lora


def test_memory_utilization_bounds_a_pool_that_is_given_no_size(load):
    def pool_bytes(**flags):
        stage = load("stage:\n  swap_space: 0", **flags).stage
        return fit_host(stage, MemoryNeeds(2**29, 2**29, 4096, 0), memory=2**31).kv_tokens * 256

    assert pool_bytes(gpu_memory_utilization=0.75) == 2**29
    assert pool_bytes(gpu_memory_utilization=0.25, kv_tokens=2**21) == 2**29
    with pytest.raises(SetupError, match="raise --gpu-memory-utilization"):
        pool_bytes(gpu_memory_utilization=0.25)


@pytest.mark.parametrize("path", ["kv", "~/kv"])
def test_tiers_are_keys_of_a_file_and_the_folder_is_made_absolute(
    load, path, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    loaded = load(f"kv_offloading_size: 0.5\nkv-disk-path: {path}\nkv_disk_size: 2")
    assert (loaded.stage.kv_offloading_size, loaded.stage.kv_disk_size) == (0.5, 2)
    assert loaded.stage.kv_disk_path == str(tmp_path / "kv")
    assert load(yaml.safe_dump(loaded.describe())) == loaded


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kv_disk_size: 2", "^--kv-disk-size needs --kv-disk-path"),
        ("kv_disk_size: 2\nkv_disk_path: null", "^--kv-disk-size needs --kv-disk-path"),
        (
            "kv_disk_path: kv\nenable_prefix_caching: false",
            "^--kv-disk-path needs the prefix cache",
        ),
        (
            "kv_offloading_size: 1\nno-enable-prefix-caching: true",
            "^--kv-offloading-size needs the",
        ),
        ("kv_offloading_size: -1", "^kv_offloading_size in .* cannot be .*equal to 0"),
        ("kv_offloading_size: 4GiB", "^kv_offloading_size in .* cannot be '4GiB'"),
        ("kv_disk_path: kv\nkv_disk_size: 0", "^kv_disk_size in .* cannot be .*greater than 0"),
        ("kv_disk_path: ''", "^kv_disk_path in .* cannot be ''"),
    ],
)
def test_a_tier_that_could_not_be_used_is_refused_by_name(load, text, message):
    with pytest.raises(SetupError, match=message):
        load(text)


def test_no_host_memory_needs_no_prefix_cache(load):
    assert load("kv_offloading_size: 0", enable_prefix_caching=False).stage.kv_offloading_size == 0


def test_set_needs_a_value(load):
    with pytest.raises(SetupError, match="has no value"):
        load("", "port")


@pytest.mark.parametrize(
    ("workers", "cores", "shares"),
    [
        (1, [0, 1], [(0, 1)]),
        (2, [0, 4, 1, 5, 2], [(0, 4), (1, 5, 2)]),
        (3, [6, 7], [(6,), (7,), (6,)]),
    ],
)
def test_workers_get_their_own_cores_and_share_when_there_are_too_few(workers, cores, shares):
    assert resources.share_cores(workers, cores) == shares


VERSION_2 = {
    "pod/memory.max": "1000",
    "pod/memory.stat": "anon 100\nfile 800\nshmem 50",
    "pod/cpu.max": "400000 100000",
    "pod/own/cpu.max": "max 100000",
}
VERSION_1 = {
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.stat": "rss 1\ntotal_rss 100\ntotal_cache 800\ntotal_shmem 50",
    "cpu,cpuacct/pod/cpu.cfs_quota_us": "400000",
    "cpu,cpuacct/pod/cpu.cfs_period_us": "100000",
    "cpu,cpuacct/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("own", "files"),
    [("0::/pod/own", VERSION_2), ("4:memory:/unseen\n3:cpu,cpuacct:/pod\n0::/", VERSION_1)],
)
def test_a_containers_limits_bound_memory_and_threads(tmp_path, monkeypatch, own, files):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    assert resources.available_memory() == 850
    assert resources.threads_for(tuple(range(5000, 5032)), workers=2) == 2


@pytest.mark.parametrize(
    ("placement", "assignments", "target"),
    [("split", [], None), ("adaptive", [], 4), ("adaptive", ["stage.gap_target=2"], 2)],
)
def test_adaptive_placement_brings_a_gap_target(placement, assignments, target):
    assert config.load(None, {"placement": placement}, assignments).stage.gap_target == target


def test_overrides_of_the_model_keep_their_numbers_from_a_file_a_flag_or_python(tmp_path):
    overrides = {
        "rope_scaling": {"factor": 4.0, "type": "yarn"},
        "rope_theta": 1e6,
        "a": [1, "2", None],
    }
    file = tmp_path / "config.yaml"
    file.write_text(
        "hf-overrides:\n  rope_scaling: {factor: 4., type: yarn}\n"
        "  rope_theta: 1e+06\n  a: [1, '2', null]"
    )
    ways = [
        (file, {}),
        (None, {"hf_overrides": json.dumps(overrides)}),
        (None, {"hf_overrides": overrides}),
    ]
    assert [config.load(*way).stage.hf_overrides for way in ways] == [overrides] * 3
    for bad in ("{'a': 1}", "[1]"):
        with pytest.raises(SetupError, match="hf_overrides cannot be"):
            config.load(None, {"hf_overrides": bad})
