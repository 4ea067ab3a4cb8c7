"""The API key, the limits and clients that leave, through real sockets."""

import asyncio
import json
import resource
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import openai
import psutil
import pytest
from fastapi import Request

from router.counters import SharedCounters
from router.errors import ApiError
from router.http.body_reader import BodyReader
from router.monitoring.routes import OPEN_PATHS
from router.settings import RouterSettings
from tests.support.serving.cluster import KEY, freeze, stopped, until
from tests.support.serving.faulty import MIDWAY, holding
from tests.support.serving.http import CHAT, COMPLETIONS, assert_refused, chat

pytestmark = pytest.mark.slow

GUARDED_PATHS = [
    *(COMPLETIONS, CHAT, "/v1/models", "/tokenize", "/detokenize", "/tokenizer_info", "/cluster"),
    *(
        "/debug/trace",
        "/internal/status",
        "/internal/generate",
        "/reset_prefix_cache",
        "/health/",
        "/static/../cluster",
    ),
]


def test_only_probes_metrics_and_the_pages_files_need_no_key(guarded):
    with httpx.Client(base_url=guarded.url, trust_env=False) as stranger:
        assert {stranger.get(path).status_code for path in OPEN_PATHS} == {200}
        assert {p for p in OPEN_PATHS if not p.startswith("/static/")} == {
            "/",
            *("/health", "/health/live", "/version", "/openapi.json"),
            "/metrics",
        }
        for path in GUARDED_PATHS:
            for method in ("GET", "POST"):
                assert_refused(stranger.request(method, path), 401, None, "API key")


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (f"bearer {KEY}", 200),
        *[(wrong, 401) for wrong in (KEY, f"Basic {KEY}", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}")],
        *[(wrong, 401) for wrong in ("Bearer", b"Bearer \xff")],
    ],
)
def test_only_the_exact_key_is_taken(guarded, header, status):
    assert guarded.http.get("/v1/models", headers={"Authorization": header}).status_code == status


def test_the_openai_client_knows_a_wrong_key_for_what_it_is(guarded):
    with pytest.raises(openai.AuthenticationError):
        guarded.openai.with_options(api_key="wrong").models.list()


def test_neither_the_key_nor_a_prompt_is_logged_or_shown(guarded):
    words = "my private words"
    guarded.complete(words)
    guarded.post(words, max_tokens=10**6)
    chat(guarded, messages=[{"role": "user", "content": words}], user=words)
    paths = "/cluster", "/metrics", "/debug/trace", "/internal/status"
    for shown in (guarded.log, *(guarded.http.get(path).text for path in paths)):
        assert words not in shown
        assert KEY not in shown


@pytest.mark.parametrize(
    ("prompt", "n", "param", "words"),
    [
        (["a"] * 1025, 1, "prompt", "1025 sequences, but the limit is 1024"),
        (["a", "b"], 513, "n", "1026 sequences, but the limit is 1024"),
        ("a", 10**18, "n", "limit is 1024"),
        ([1] * 5000, 1000, "prompt", "limit of 4194304 prompt tokens"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_too_many_sequences_in_one_request_are_a_400(server, prompt, n, param, words):
    assert_refused(server.post(prompt, n=n), 400, param, words)


def test_past_4096_waiting_sequences_requests_get_a_429_until_there_is_room(server):
    with ExitStack() as clients, stopped(server, "decode"):
        for n in (1024, 1024, 1024, 1023):
            clients.enter_context(server.connect([1], n=n))
        until(lambda: server.sample("num_requests_waiting") == 4095)
        assert_refused(server.post([1], n=2), 429, None, "4095 sequences are waiting")
        clients.enter_context(server.connect([1]))
        until(lambda: server.sample("num_requests_waiting") == 4096)
        for stream in (False, True):
            assert_refused(refused := server.post([1], stream=stream), 429, None, "limit is 4096")
            assert int(refused.headers["Retry-After"]) > 0
        assert server.http.get("/health").status_code == 200
    until(lambda: server.sample("num_requests_waiting") == 0)
    server.complete([1])


def test_waiting_prompts_are_bounded_in_tokens_too(server):
    with stopped(server, "decode"), server.connect([1] * 4096, n=1024):
        until(lambda: server.sample("num_requests_waiting") == 1024)
        assert_refused(server.post([1]), 429, None, "4194304 prompt tokens are waiting")


def test_huge_requests_are_refused_in_capped_memory_while_streams_and_health_go_on(server):
    size = 16 * 2**20 - 100
    text, tokens, lists = (
        b'"%s"' % (b"a " * (size // 2)),
        b"300," * (size // 4),
        b"[]," * (size // 3),
    )
    bodies = [
        (COMPLETIONS, b'{"prompt": %s}' % text),
        (COMPLETIONS, b'{"prompt": [%s1]}' % tokens),
        (COMPLETIONS, b'{"prompt": [%s[]]}' % lists),
        (CHAT, b'{"messages": [{"role": "user", "content": %s}]}' % text),
        ("/tokenize", b'{"prompt": %s}' % text),
        (COMPLETIONS, b" " * 17 * 2**20),
    ] * 3
    router = server.router
    _, hard = before = router.rlimit(resource.RLIMIT_DATA)
    router.rlimit(resource.RLIMIT_DATA, (router.memory_info().data + 3 * 2**29, hard))
    try:
        with ThreadPoolExecutor(len(bodies)) as pool:
            posts = [pool.submit(server.http.post, path, content=body) for path, body in bodies]
            rounds = 0
            while not all(post.done() for post in posts):
                assert server.http.get("/health").status_code == 200
                server.complete([1], max_tokens=2)
                rounds += 1
    finally:
        router.rlimit(resource.RLIMIT_DATA, before)
    assert [post.result().status_code for post in posts] == [*[400] * 5, 413] * 3
    assert rounds > 3


def test_a_body_with_no_length_is_cut_off_at_the_limit(server):
    parts = (b" " * 2**20 for _ in range(17))
    assert_refused(server.http.post(COMPLETIONS, content=parts), 413, None, str(16 * 2**20))


def test_uploads_that_stall_delay_nobody(server):
    with ExitStack() as clients:
        stalled = [clients.enter_context(server.connect("x" * 2**20, withhold=9)) for _ in range(8)]
        assert_refused(server.post("x" * 2**20), 400, "prompt", "context length")
        assert not select.select(stalled, [], [], 0)[0]


def test_an_upload_that_stalls_gets_a_408(guarded):
    with guarded.connect("x", withhold=9) as client:
        assert client.recv(12) == b"HTTP/1.1 408"


def test_the_bodies_being_read_are_bounded_together():
    async def scenario():
        reader = BodyReader(
            RouterSettings(max_body_bytes=2**20, max_upload_bytes=2**20), SharedCounters.create()
        )

        def read(size):
            async def receive():
                return {"type": "http.request", "body": bytes(size)}

            return reader.read(
                Request({"type": "http", "headers": [], "state": {"tenant": ""}}, receive)
            )

        async with read(2**20), read(100):
            with pytest.raises(ApiError, match="limit of 1048576 bytes") as caught:
                await read(2**19).__aenter__()
            assert caught.value.status == 429
        async with read(2**20) as body:
            assert len(body) == 2**20
            with pytest.raises(ApiError, match="limit of 1048576 bytes"):
                reader.hold(2**19, "")
        release = reader.hold(2**20, "")
        with pytest.raises(ApiError, match="limit of 1048576 bytes"):
            await read(2**19).__aenter__()
        release()
        reader.hold(2**20, "")

    asyncio.run(scenario())


@pytest.mark.parametrize("value", ["[]", "{}", '""', "0"])
def test_a_body_of_very_many_values_is_refused_also_if_its_strings_hide_them(server, value):
    values = "[%s]" % ",".join([value] * 2**17)  # noqa: UP031
    call = {"function": {"name": "f", "arguments": f'{{"a": {values}}}'}}
    for message in (
        {"role": "user", "content": "a", "unknown": [json.loads(values)] * 4},
        {"role": "assistant", "tool_calls": [call] * 4},
    ):
        assert_refused(chat(server, messages=[message]), 400, None, "limit of 524288 values")


def test_the_logprobs_of_scored_prompts_count_against_a_limit_until_they_are_sent(server):
    scoring = {"echo": True, "logprobs": 20, "max_tokens": 0}
    assert_refused(server.post([[1] * 8000] * 25, **scoring), 400, "logprobs", "limit is 4194304")
    with stopped(server, "decode"), server.connect([[1] * 8000] * 24, **scoring):
        until(lambda: server.sample("num_requests_waiting") == 24)
        assert_refused(server.post([1] * 8000, **scoring), 429, None, "prompt log-probs")
    until(lambda: server.sample("num_requests_waiting") == 0)
    assert server.post([1] * 8000, **scoring).status_code == 200


def test_a_reply_with_too_many_logprobs_to_hold_is_refused_unless_it_is_streamed(server):
    bulky = {"n": 32, "max_tokens": 8000, "logprobs": 20}
    assert_refused(server.post([1], **bulky), 400, "logprobs", "limit is 4194304; stream it")
    with server.connect([1], stream=True, **bulky) as client:
        assert client.recv(12) == b"HTTP/1.1 200"


def test_a_request_that_waits_for_a_frozen_builder_is_counted_until_its_client_leaves(server):
    def end(builder):
        with suppress(psutil.NoSuchProcess):
            builder.kill()

    assert server.post([1], guided_choice=["before the freeze"]).status_code == 200
    with stopped(server), ExitStack() as cleanup:  # so that no new builder can end the wait
        for builder in server.router.children():
            freeze(builder)
            cleanup.callback(end, builder)
        with server.connect([1], guided_choice=["during the freeze"]):
            until(lambda: server.sample("num_requests_waiting") == 1)
        until(lambda: server.sample("num_requests_waiting") == 0)
    assert server.post([1], guided_choice=["after the freeze"]).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_before_the_first_token_aborts_its_request(guarded, stream):
    """With prefill stopped, only an abort can end the request."""
    with stopped(guarded, "prefill"):
        with guarded.connect([[1] * 40, [2]], n=2, stream=stream):
            until(lambda: guarded.workers("decode")[0]["leases"] == 2)
        until(lambda: guarded.workers("decode")[0]["leases"] == 0)
    guarded.complete([2])  # by now prefill has read all that was sent while it was stopped

    def prefill_has_let_go():
        guarded.http.get("/debug/trace")  # a round trip, so that prefill's last report is recent
        return not guarded.workers("prefill")[0]["leases"]

    until(lambda: prefill_has_let_go() and prefill_has_let_go())


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_while_decoding_aborts_every_choice(guarded, stream):
    aborts, tokens = (
        guarded.count("request_success", finished_reason="abort"),
        guarded.count("generation_tokens"),
    )
    with holding(guarded, "stream"):
        with guarded.connect([1], n=8, max_tokens=255, stream=stream, **MIDWAY):
            until(lambda: guarded.count("generation_tokens") > tokens)
        until(lambda: guarded.count("request_success", finished_reason="abort") == aborts + 8)
    guarded.assert_nothing_held()
    rows = guarded.http.get("/internal/status").json()["requests"][-8:]
    assert all(row["outputs"] < 255 for row in rows)
