"""Tenants, roles, verdicts, traces and gateways' metrics, on one real cluster."""

import gzip
import json
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
import transformers
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from prometheus_client.parser import text_string_to_metric_families

from router.monitoring import tracing
from tests.support.models.adapters import save_adapter
from tests.support.serving.cluster import GREEDY, KEY, events, serve, until

pytestmark = pytest.mark.slow

TENANTS = {"main one": {"keys": [KEY], "weight": 3}, "trial": {"keys": ["kt"], "max_running": 1}}
ADMIN, TRIAL = {"Authorization": "Bearer ka"}, {"Authorization": "Bearer kt"}
PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.is_open.wait()
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        for resource in otlp.ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.spans += (span for scope in resource.scope_spans for span in scope.spans)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as running:
        running.spans, running.is_open = [], threading.Event()
        running.is_open.set()
        threading.Thread(target=running.serve_forever).start()
        yield running
        running.is_open.set()
        running.shutdown()


@pytest.fixture(scope="module")
def server(tiny, collector, tmp_path_factory):
    adapter = tmp_path_factory.mktemp("adapter")
    save_adapter(transformers.AutoModelForCausalLM.from_pretrained(tiny), adapter, 0)
    options = ["--dtype", "float32", "--kv-tokens", 4096, "--prefill", 1, "--decode", 2]
    options += ["--auto-roles", "--admin-key", "ka", "--set", f"tenants={json.dumps(TENANTS)}"]
    options += ["--otlp-traces-endpoint", f"http://127.0.0.1:{collector.server_port}/v1/traces"]
    options += ["--metrics-prefix", "vllm:", "--set", "stage.always_load=true"]
    options += ["--max-num-seqs", 4, "--log-level", "warning", "--lora-modules", f"mine={adapter}"]
    with serve(tiny, *options, variables={"OTEL_BSP_SCHEDULE_DELAY": "50"}) as running:
        yield running


def explain(server, *options):
    command = [sys.executable, "-m", "pdloop", "explain", server.url, "--api-key", KEY, *options]
    return subprocess.run(command, capture_output=True, text=True)


def test_an_idle_cluster_is_short_of_nothing(server):
    assert "Nothing is short" in explain(server).stdout
    assert json.loads(explain(server, "--json", "--seconds", "5").stdout)["short"] is None
    refused = explain(server, "--seconds", "nan")
    assert refused.returncode == 1 and "seconds should be from 1 to 900" in refused.stderr


def series(server, headers=None):
    found = {}
    for family in text_string_to_metric_families(server.http.get("/metrics", headers=headers).text):
        for sample in family.samples:
            found.setdefault(sample.name, []).append(sample)
    return found


def test_only_the_admin_sees_each_tenants_usage(server):
    body = {"prompt": [5] * 40, "max_tokens": 3, "n": 3, **GREEDY}
    for _ in range(2):
        assert server.http.post("/v1/completions", json=body, headers=TRIAL).status_code == 200
    server.complete([1], max_tokens=1)
    until(lambda: len(series(server, ADMIN)["vllm:tenant_device_seconds_total"]) >= 4)
    assert "trial" not in server.http.get("/metrics", headers=TRIAL).text
    usage = series(server, ADMIN)
    wanted = {"sequences": 6, "prompt_tokens": 80, "cached_tokens": 32, "generation_tokens": 18}
    for name, value in wanted.items():
        own = {each.labels["tenant"]: each.value for each in usage[f"vllm:tenant_{name}_total"]}
        assert own["trial"] == value and "main one" in own


def test_a_gateway_finds_one_series_of_each_gauge_that_it_reads(server):
    with server.stream([1] * 50, model="mine", max_tokens=4000) as response:
        next(chunks := events(response))
        until(lambda: series(server)["vllm:lora_requests_info"][0].labels["running_lora_adapters"])
        found = series(server)
        chunks.close()
    names = "num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"
    (waiting,), (running,), (usage,) = (found[f"vllm:{name}"] for name in names)
    assert (waiting.value, running.value) == (0, 1) and 0 < usage.value <= 0.5
    (adapters,), (sizes,) = found["vllm:lora_requests_info"], found["vllm:cache_config_info"]
    assert (adapters.labels["running_lora_adapters"], adapters.labels["max_lora"]) == ("mine", "8")
    assert (sizes.labels["block_size"], sizes.labels["num_gpu_blocks"]) == ("16", "512")
    assert all(name.startswith("vllm:") for name in found)


def test_another_systems_split_of_a_request_is_refused_by_name(server):
    refused = server.post([1], kv_transfer_params={"do_remote_decode": True})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "kv_transfer_params")
    assert server.post([1], kv_transfer_params=None).status_code == 200


def trace_of(collector, trace_id):
    def spans():
        return {each.name: each for each in collector.spans if each.trace_id.hex() == trace_id}

    until(lambda: "llm_request" in spans())
    return spans()


def test_a_request_has_a_span_for_each_phase_under_its_clients_span(server, collector):
    first = server.complete("a secret text, " * 3, max_tokens=49, return_token_ids=True)
    prompt = [*first["prompt_token_ids"], *first["token_ids"]]
    body = {"prompt": prompt, "max_tokens": 900, "stream": True, **GREEDY}
    headers = {"traceparent": "00-{}-{}-01".format(*PARENT)}
    with server.http.stream("POST", "/v1/completions", json=body, headers=headers) as response:
        next(chunks := events(response))
        server.kill(until(lambda: [w for w in server.workers("decode") if w["requests"]])[0])
        assert list(chunks)[-1] == "[DONE]"
    spans = trace_of(collector, PARENT[0])
    root = spans.pop("llm_request")
    assert spans.keys() == {"queue", "load", "prefill", "transfer", "decode", "resume"}
    assert root.parent_span_id.hex() == PARENT[1]
    for each in spans.values():
        assert each.parent_span_id == root.span_id
        times = [at for s in (root, each) for at in (s.start_time_unix_nano, s.end_time_unix_nano)]
        assert times[0] <= times[2] < times[3] <= times[1]
    named = {each.key: each.value for each in root.attributes}
    assert named["gen_ai.usage.prompt_tokens"].int_value == len(prompt)
    assert named["gen_ai.usage.completion_tokens"].int_value == 900
    latency = {
        name: named[f"gen_ai.latency.{name}"].double_value for name in ("e2e", "time_in_queue")
    }
    assert 0 < latency["time_in_queue"] < latency["e2e"]
    assert not any(b"secret" in each.SerializeToString() for each in collector.spans)
    server.wait_until_whole()


def test_requests_go_on_while_the_collector_hangs(server, collector):
    collector.is_open.clear()
    try:
        for _ in range(20):
            server.complete([1], max_tokens=1)
    finally:
        collector.is_open.set()


def test_spans_that_could_not_be_sent_are_freed(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.1")
    monkeypatch.setattr(tracing, "_FAILURE_INTERVAL_S", 0)
    tracer, spans = tracing.Tracer("http://127.0.0.1:9/v1/traces", "m"), []
    for _ in range(2):
        with tracer._tracer.start_span("a") as span:
            spans.append(weakref.ref(span._attributes))
        tracer._provider.force_flush()
    tracer.close()
    assert spans[0]() is None


def test_spans_go_by_grpc_unless_the_endpoint_is_that_of_http():
    class Service(otlp_grpc.TraceServiceServicer):
        def Export(self, request, _):
            calls.append(request)
            return otlp.ExportTraceServiceResponse()

    calls, listener = [], grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Service(), listener)
    port = listener.add_insecure_port("127.0.0.1:0")
    listener.start()
    try:
        assert tracing._exporter(f"grpc://127.0.0.1:{port}").export([]).name == "SUCCESS" and calls
    finally:
        listener.stop(None)


@pytest.mark.parametrize(
    ("prompt", "outputs", "short", "prefills"), [(2000, 3, "prefill", 2), (3, 100, "decode", 1)]
)
def test_a_worker_moves_each_way_with_the_load_and_no_token_changes(
    server, prompt, outputs, short, prefills
):
    def reply():
        salt, tokens = str(random.random()), [at % 199 for at in range(prompt)]
        return server.complete(tokens, max_tokens=outputs, cache_salt=salt)["token_ids"]

    def send():
        while not is_over.is_set():
            assert reply() == expected

    expected, is_over, pids = reply(), threading.Event(), {each["pid"] for each in server.workers()}
    with ThreadPoolExecutor(24) as pool:
        running = [pool.submit(send) for _ in range(24)]
        try:
            until(lambda: len(server.workers("prefill")) == prefills, seconds=100, pause_s=0.3)
            assert server.http.get("/cluster/explain?seconds=6").json()["short"] == short
        finally:
            is_over.set()
    assert not any(each.result() for each in running)
    assert {each["pid"] for each in server.workers()} == pids
