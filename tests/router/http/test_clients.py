"""What real clients send, in every API where they can send it."""

import json

import pytest

from tests.support.models.checkpoints import SPECIAL
from tests.support.serving.cluster import stopped, until
from tests.support.serving.http import CHAT, COMPLETIONS, HELLO, assert_refused, chat, ids, saying

pytestmark = pytest.mark.slow

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
START = SPECIAL.index("<|im_start|>")


def bodies(text, **fields):
    turns = [{"role": "user", "content": text}]
    own = {COMPLETIONS: {"prompt": text}, CHAT: {"messages": turns}}
    own |= {MESSAGES: {"messages": turns}, RESPONSES: {"input": text}}
    return {path: body | {"max_tokens": 2} | fields for path, body in own.items()}


def post(server, path, body):
    response = server.http.post(path, content=json.dumps(body))
    assert response.status_code == 200, response.text
    return response.json()


def test_half_an_emoji_is_read_as_the_replacement_character(server):
    for path, body in bodies("cut \ud83d", stop="\udc00").items():
        post(server, path, body)
    assert post(server, "/tokenize", {"prompt": "cut \ud83d"})["tokens"] == ids(
        server, "cut \ufffd"
    )
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": "\\ud83d"}'}}
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}]
    tokens = post(server, "/tokenize", {"messages": messages})["tokens"]
    assert '{"a": "\ufffd"}' in post(server, "/detokenize", {"tokens": tokens})["prompt"]


def test_a_turn_with_no_text_is_an_empty_one(server):
    prompts = [
        chat(server, messages=[*HELLO, {"role": "assistant", "content": text}, *HELLO]).json()
        for text in (None, "")
    ]
    assert prompts[0]["prompt_token_ids"] == prompts[1]["prompt_token_ids"]


@pytest.mark.parametrize(
    ("stop", "text", "length"),
    [("<|im_start|>", "a", 2), ("a<|im_start|>b", "", 3), ("<|im_start|>c", "abc", 4)],
)
def test_a_special_token_can_be_part_of_a_stop_string_and_never_shows(server, stop, text, length):
    a, b, c = ids(server, "abc")
    choice = server.complete([5], stop=stop, **saying([a, START, b, c]))
    assert (choice["text"], len(choice["token_ids"])) == (text, length)
    assert choice["finish_reason"] == ("length" if length == 4 else "stop")


def test_a_message_names_the_special_token_that_stopped_it(server):
    body = bodies("a", logit_bias={START: 100}, stop_sequences=["<|im_start|>"])[MESSAGES]
    reply = post(server, MESSAGES, body)
    assert (reply["stop_sequence"], reply["usage"]["output_tokens"]) == ("<|im_start|>", 1)


def test_a_seed_of_minus_one_is_none_and_the_reply_gives_the_one_used(server):
    choices = [server.complete([1], temperature=9, seed=-1) for _ in range(3)]
    assert len({choice["pdloop"]["seed"] for choice in choices} - {-1}) == 3
    again = server.complete([1], temperature=9, seed=choices[0]["pdloop"]["seed"])
    assert again["token_ids"] == choices[0]["token_ids"]


def test_a_whole_number_may_have_a_point(server):
    counts = dict.fromkeys(["n", "top_k", "seed", "min_tokens", "max_loops", "priority"], 1.0)
    for path, body in bodies("a", max_tokens=2.0, stop_token_ids=[5.0], **counts).items():
        post(server, path, body)
        assert server.http.post(path, json=body | {"max_tokens": 2.5}).status_code == 400
    assert server.complete([7.0, 8], max_tokens=3.0)["prompt_token_ids"] == [7, 8]
    assert_refused(server.post([7.5]), 400, "prompt", "token ids")
    assert post(server, "/detokenize", {"tokens": [1.0]}) == {"prompt": "<|im_start|>"}
    assert len(server.scale(decode=1.0)) == 2


def test_parts_of_characters_have_distinct_keys(server):
    prompt = ids(server, "😀")[:-1]
    logprobs = server.complete(prompt, logprobs=20, echo=True, max_tokens=4)["logprobs"]
    assert logprobs["tokens"][:3] == ["bytes:\\xf0", "bytes:\\x9f", "bytes:\\x98"]
    assert [len(top) for top in logprobs["top_logprobs"][3:]] == [20] * 4
    scored = zip(
        *(logprobs[k][1:] for k in ("tokens", "token_logprobs", "top_logprobs")), strict=True
    )
    assert all(top[token] == logprob for token, logprob, top in scored)


@pytest.mark.parametrize("path", [*bodies(""), "/tokenize", "/cluster/scale"])
def test_a_packed_body_is_a_415_that_names_its_encoding(server, path):
    response = server.http.post(path, content=b"\x1f\x8b", headers={"Content-Encoding": "gzip"})
    assert response.status_code == 415 and "'gzip'" in response.json()["error"]["message"]


@pytest.mark.parametrize("path", bodies(""))
def test_a_silent_stream_gets_comments_and_then_its_tokens(guarded, path):
    request = guarded.http.stream("POST", path, json=bodies("a", stream=True)[path])
    with stopped(guarded, "decode"):
        lines = filter(None, request.__enter__().iter_lines())
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
    assert any(line.startswith("data: {") for line in list(lines))


def cached_and_moved(server, prompt, **fields):
    reply = server.post(prompt, max_tokens=1, **fields).json()
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return cached, reply["choices"][0]["pdloop"]["transferred_tokens"]


def test_a_salt_keeps_tenants_apart_on_both_workers(server):
    found = [cached_and_moved(server, [9] * 40, cache_salt=salt) for salt in ("a", "a", "b", None)]
    assert found[:3] == [(0, 40), (32, 8), (0, 40)]
    for path, body in bodies("a", cache_salt="a").items():
        post(server, path, body)


def test_a_reset_empties_the_cache_of_both_workers_and_spares_a_running_stream(server):
    expected = server.complete([10] * 40, max_tokens=300)["token_ids"]
    assert cached_and_moved(server, [10] * 40) == (32, 8)
    with server.stream([10] * 40, max_tokens=300) as response:
        until(lambda: server.sample("num_requests_waiting") == 0)
        assert post(server, "/reset_prefix_cache", None) == {"success": True}
        assert cached_and_moved(server, [10] * 40) == (0, 40)
        chunks = [json.loads(line[6:]) for line in response.iter_lines() if "{" in line]
    assert [chunk["choices"][0]["token_ids"][0] for chunk in chunks] == expected


@pytest.mark.parametrize(
    ("path", "field", "turn"),
    [
        ("/v1/chat/completions", "messages", {"role": "assistant"}),
        ("/v1/chat/completions", "messages", {"role": "tool", "tool_call_id": "a"}),
        ("/v1/messages", "messages", {"role": "assistant"}),
        ("/v1/responses", "input", {"role": "assistant"}),
    ],
)
def test_a_turn_whose_text_is_null_is_an_empty_one_in_every_api(server, path, field, turn):
    def prompt_tokens(content):
        limit = "max_output_tokens" if field == "input" else "max_tokens"
        body = {
            field: [*HELLO, turn | {"content": content}, *HELLO],
            limit: 1,
            "cache_salt": f"{path}{turn}{content}",
        }
        usage = server.http.post(path, json=body).raise_for_status().json()["usage"]
        return usage.get("prompt_tokens") or usage["input_tokens"]

    assert prompt_tokens(None) == prompt_tokens("")
