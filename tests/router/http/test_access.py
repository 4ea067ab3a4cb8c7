"""A server as an operator starts it: TLS, keys, origins and a JSON log, in vLLM's spellings."""

import asyncio
import json
import re
import ssl

import httpx
import pytest
from starlette.responses import JSONResponse

from pd import config
from router.http.access import KeyMiddleware
from router.http.listener import Listener
from router.protocols.completions.body import CompletionBody
from router.protocols.input_processor import InputProcessor
from router.protocols.prompts import PromptEncoder
from router.settings import RouterSettings
from stage.api import LoopLimits, SetupError
from tests.support.serving.cluster import KEY, certificate, events, serve, until
from tests.support.serving.http import COMPLETIONS, assert_refused

pytestmark = pytest.mark.slow

ORIGIN, BODY = "https://app.example", {"prompt": "my private words", "max_tokens": 3}
TEAM = ["sk-one", "sk-two"]
ADMIN_ROUTES = [
    ("POST", "/cluster/scale"),
    ("POST", "/reset_prefix_cache"),
    ("GET", "/debug/trace"),
]


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    certfile, keyfile = certificate(tmp_path_factory.mktemp("tls"))
    options = ["--api-key", KEY, "second", "--admin_key", "admin", "--model", tiny, "-tp", 1]
    options += ["--served-model-name", "one", "two", "--dtype", "float", "--kv-tokens", "1K"]
    options += ["--allowed-origins", json.dumps([ORIGIN]), "--trust-remote-code"]
    options += ["--max-model-len", 1024]
    options += ["--ssl-certfile", certfile, "--ssl-keyfile", keyfile]
    options += ["--log-format", "json", "--log-level", "DEBUG"]
    options += ["--set", f"tenants={json.dumps({'team': {'keys': TEAM}})}"]
    with serve(*options, verify=ssl.create_default_context(cafile=certfile)) as running:
        yield running


def send(server, key, method="POST", path=COMPLETIONS, body=BODY, **headers):
    headers |= {"Authorization": f"Bearer {key}" if key else ""}
    return server.http.request(method, path, json=body, headers=headers)


def lines(server, **fields):
    records = map(json.loads, server.log.splitlines())
    return [record for record in records if fields.items() <= record.items()]


def test_it_speaks_only_tls(server):
    assert server.url.startswith("https://")
    with pytest.raises(httpx.TransportError):
        httpx.get(server.url.replace("https", "http") + "/health", trust_env=False)


def test_each_key_and_each_name_works(server):
    assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == ["one", "two"]
    for key, name in ((KEY, "one"), ("second", "two"), ("admin", None)):
        assert send(server, key, body=BODY | {"model": name}).json()["model"] == "one"
    assert_refused(send(server, "third"), 401, None, "API key")
    assert_refused(send(server, KEY, body=BODY | {"model": "x"}), 404, "model", "'one', 'two'")
    assert not re.search(r'second|"admin"|sk-|team', server.http.get("/cluster").text)


@pytest.mark.parametrize(("method", "path"), ADMIN_ROUTES)
def test_only_the_admin_key_may_scale_trace_and_reset(server, method, path):
    statuses = [send(server, key, method, path, {"decode": 1}) for key in (None, KEY, "admin")]
    assert [response.status_code for response in statuses] == [401, 403, 200]


@pytest.mark.parametrize(
    "path",
    [
        "/pause",
        "/resume",
        "/update_weights_from_disk",
        "/v1/load_lora_adapter",
        "/v1/unload_lora_adapter",
    ],
)
def test_only_the_admin_key_may_change_what_is_served(server, path):
    assert [send(server, key, "POST", path, {}).status_code for key in (None, KEY)] == [401, 403]


def ask(settings, path, headers):
    """Return the reply of a route that tells its tenant, behind the keys of these settings."""

    async def route(scope, receive, send):
        await JSONResponse(scope["state"]["tenant"])(scope, receive, send)

    async def get():
        app = KeyMiddleware(route, config.load(None, settings).router, ())
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.get(f"http://127.0.0.1{path}", headers=headers)

    return asyncio.run(get())


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({"api_key": "a"}, 200),
        ({"api_key": ["a", "a"]}, 200),
        ({"api_key": ["a", "b"]}, 403),
        ({"api_key": ["a", "b"], "admin_key": "a"}, 200),
        ({"api_key": ["a", "b"], "tenants": {"team": {"keys": ["a", "b"]}}}, 200),
        ({"api_key": "b", "tenants": {"team": {"keys": "a"}}}, 403),
        ({"tenants": {"one": {"keys": "a"}, "two": {"keys": "b"}}}, 403),
    ],
)
def test_a_key_may_scale_trace_and_reset_only_if_it_has_the_server_to_itself(settings, status):
    for _, path in ADMIN_ROUTES:
        assert ask(settings, path, {"x-api-key": "a"}).status_code == status
    assert ask(settings, COMPLETIONS, {"x-api-key": "a"}).status_code == 200
    assert ask(settings, COMPLETIONS, {}).status_code == 401


@pytest.mark.parametrize(
    ("settings", "tenant", "least"),
    [
        ({}, "", -9),
        ({"api_key": "a", "admin_key": "b"}, "key-1", -9),
        ({"api_key": ["a", "b"]}, "key-1", 0),
        ({"api_key": ["a", "b"], "admin_key": "c"}, "admin-key", -9),
        ({"api_key": "b", "tenants": '{"team": {"keys": "a", "min_priority": -3}}'}, "team", -3),
    ],
)
def test_a_priority_passes_other_tenants_only_as_far_as_the_operator_allows(
    settings, tenant, least
):
    router = config.load(None, settings).router
    encoder, limits = PromptEncoder(None, 9, 99), LoopLimits(1, False, 1, 1, 1)
    processor = InputProcessor(encoder, frozenset(), {}, limits, router, 0, "", tenant)
    for asked, given in (-9, least), (5, 5):
        body = CompletionBody.model_validate({"prompt": [1], "priority": asked})
        assert processor.completion(body).generations[0].request.priority == given


def test_the_tenant_is_that_of_the_first_known_key_in_either_header():
    for bearer, other, tenant in ("a", "b", "key-1"), ("wrong", "b", "key-2"), ("b", "", "key-2"):
        headers = {"Authorization": f"Bearer {bearer}", "x-api-key": other}
        assert ask({"api_key": ["a", "b"]}, COMPLETIONS, headers).json() == tenant


def test_only_the_keys_of_one_tenant_share_cached_prefixes(server):
    def cached(key):
        body = {"prompt": list(range(100, 140)), "max_tokens": 2, "cache_salt": "same"}
        usage = send(server, key, body=body).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert list(map(cached, [KEY, "second", "admin", *TEAM, KEY])) == [0, 0, 0, 0, 32, 32]


def test_only_the_keys_of_one_tenant_share_stored_responses(server):
    body = {"input": "Hi", "max_output_tokens": 2, "guided_regex": "a+"}
    made = send(server, TEAM[0], path="/v1/responses", body=body).json()
    uses = [
        ("POST", "/v1/responses", body | {"previous_response_id": made["id"]}),
        ("POST", "/v1/responses", body | {"input": [{"id": made["output"][0]["id"]}]}),
        *((method, f"/v1/responses/{made['id']}", None) for method in ("GET", "DELETE")),
    ]
    for key, status in (None, 401), (KEY, 404), ("admin", 404), (TEAM[1], 200):
        assert [send(server, key, *use).status_code for use in uses] == [status] * len(uses)


def test_the_status_shows_a_key_its_tenants_requests_and_the_admin_key_all(server):
    def shown(key):
        requests = send(server, key, "GET", "/internal/status").json()["requests"]
        return {request["id"].rpartition("-")[0] for request in requests}

    quiet = send(server, TEAM[0]).json()["id"]
    busy = send(server, "second", body=BODY | {"n": 20, "max_tokens": 1}).json()["id"]
    with server.stream("a", max_tokens=1000) as stream:  # which is sent with KEY
        running = next(chunks := events(stream))["id"]
        ours = {quiet, busy, running}
        assert [shown(key) & ours for key in (TEAM[1], "second")] == [{quiet}, {busy}]
        assert shown(KEY) & ours == {running}
        assert {busy, running} <= shown("admin")
        chunks.close()


def test_the_log_names_each_tenant_and_no_key(server):
    tenants = {KEY: "key-1", "second": "key-2", TEAM[1]: "team", "admin": "admin-key", "sk-x": None}
    for number, key in enumerate(tenants):
        send(server, key, "GET", "/v1/models", **{"X-Request-Id": f"who-{number}"})
    until(lambda: lines(server, request_id=f"who-{len(tenants) - 1}"))
    named = [lines(server, request_id=f"who-{n}")[0].get("tenant") for n in range(len(tenants))]
    assert named == list(tenants.values())
    assert not re.search(rf'{KEY}|"second"|"admin"|sk-', server.log)


def test_a_listed_origin_passes_its_preflight_with_no_key_and_no_other_gets_anything(server):
    asked = {"Access-Control-Request-Method": "DELETE"}
    asked["Access-Control-Request-Headers"] = "authorization,x-stainless-os"
    allowed = send(server, None, "OPTIONS", Origin=ORIGIN, **asked)
    assert allowed.is_success and "authorization" in allowed.headers["Access-Control-Allow-Headers"]
    for origin in (ORIGIN, "https://app.example.evil"):
        for response in (
            send(server, None, "OPTIONS", Origin=origin, **asked),
            send(server, None, Origin=origin),
            send(server, KEY, body={}, Origin=origin),
            send(server, KEY, body=BODY | {"stream": True}, Origin=origin),
        ):
            assert response.headers["X-Request-Id"]
            if origin == ORIGIN:
                assert response.headers["Access-Control-Allow-Origin"] == ORIGIN
            else:
                assert not any(name.startswith("access-control") for name in response.headers)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_has_one_line_and_its_id_is_in_those_of_its_workers(server, stream):
    name = f'my "id" {stream}'
    response = send(server, KEY, body=BODY | {"stream": stream}, **{"X-Request-Id": name})
    assert response.headers["X-Request-Id"] == name
    (line,) = until(lambda: lines(server, request_id=name, message="request"))
    assert (line["route"], line["status"], line["resumes"]) == (COMPLETIONS, 200, 0)
    assert (line["prompt_tokens"], line["completion_tokens"]) == (16, 3) or line[
        "finish_reason"
    ] == "stop"
    assert 0 <= line["queue_s"] <= line["first_token_s"] <= line["duration_s"]
    workers = {each.get("worker") for each in lines(server, request_id=name)}
    assert workers == {None, line["prefill"], line["decode"]}
    assert "private" not in server.log and KEY not in server.log


@pytest.mark.parametrize("given", ["", "a" * 201, "caf\xe9".encode()])
def test_an_id_is_made_if_none_can_be_used(server, given):
    response = send(server, None, **{"X-Request-Id": given})
    assert re.fullmatch("[0-9a-f]{32}", made := response.headers["X-Request-Id"])
    assert until(lambda: lines(server, request_id=made))[0]["status"] == 401


def test_requests_are_counted_by_route_and_no_client_can_add_one(server):
    cases = [("/v1/models/x", "/v1/models/{model}"), ("/my/secret", "other")]
    for path, route in cases:
        before = server.samples(route=route, status="404")["http_requests_total"]
        assert server.http.get(path).status_code == 404
        assert server.count("http_requests", route=route, status="404") == before + 1
    assert "secret" not in server.http.get("/metrics").text + server.log


def test_each_flag_that_changes_nothing_has_one_line(server):
    notes = [line["message"].split()[0] for line in lines(server, level="warning")]
    assert notes == ["--trust-remote-code"]


def test_a_bad_certificate_ends_the_start_with_its_cause(tmp_path):
    certfile, keyfile = map(str, certificate(tmp_path))
    (tmp_path / "other").mkdir()
    _, other_key = certificate(tmp_path / "other")
    for given, message in [
        ((None, keyfile), "needs --ssl-certfile"),
        ((certfile, "absent"), "cannot read absent .* --ssl-keyfile"),
        ((certfile, None), "not a certificate and its private key"),
        ((certfile, str(other_key)), "not a certificate and its private key"),
    ]:
        with pytest.raises(SetupError, match=message):
            Listener(RouterSettings(port=0, ssl_certfile=given[0], ssl_keyfile=given[1]))
