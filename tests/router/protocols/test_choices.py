"""Several choices, several prompts, and the text of each, through a real socket and cluster."""

from functools import partial

import pytest

from tests.support.serving.cluster import GREEDY, events, until
from tests.support.serving.http import CHAT, COMPLETIONS, HELLO, chat, ids, joined, saying, streamed

PROMPT = [3]  # it has none of the tokens that these tests make the model say


def said(server, tokens, **fields):
    """The whole choice, and the texts of the chunks that join to it."""
    tokens = ids(server, tokens) if isinstance(tokens, str) else tokens
    body = {"prompt": PROMPT, **GREEDY, "seed": 0, **saying(tokens), **fields}
    whole, chunks = server.complete(**body), streamed(server, COMPLETIONS, body)
    assert joined(chunks) == [whole]
    return whole, [chunk["choices"][0]["text"] for chunk in chunks]


def test_a_character_that_spans_tokens_is_sent_in_one_piece(server):
    assert said(server, "a€b")[1] == ["a", "", "", "€", "b"]


def test_output_that_ends_inside_a_character_ends_with_its_replacement(server):
    assert said(server, "a€b", max_tokens=3)[1] == ["a", "", "\ufffd"]


@pytest.mark.parametrize(
    ("fields", "pieces", "finish"),
    [
        ({"stop": "bcd"}, ["a", "", "", ""], "stop"),
        ({"stop": ["zz", "cd", "bcd"]}, ["a", "", "", ""], "stop"),
        ({"stop": "bcd", "include_stop_str_in_output": True}, ["a", "", "", "bcd"], "stop"),
        ({"stop": "bcx"}, ["a", "", "", "bcd", "e"], "length"),
        ({"stop": "def"}, ["a", "b", "c", "", "de"], "length"),
        ({"stop": "e"}, ["a", "b", "c", "d", ""], "stop"),
        ({"stop": "a"}, [""], "stop"),
        ({"stop": ["b", "d"], "min_tokens": 2}, ["a", "", "bc", ""], "stop"),
        ({"stop": ""}, ["a", "b", "c", "d", "e"], "length"),
    ],
    ids=str,
)
def test_a_matched_stop_string_is_never_sent_and_a_partial_one_is(server, fields, pieces, finish):
    whole, sent = said(server, "abcde", **fields)
    assert (sent, whole["finish_reason"], len(whole["token_ids"])) == (pieces, finish, len(pieces))


def test_a_stop_string_ends_the_work_and_is_not_looked_for_in_the_prompt(server):
    (letter,) = ids(server, "x")
    reply = server.post(
        "xx", logit_bias={letter: 100}, stop="xxx", max_tokens=8000, echo=True
    ).json()
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("xx", 3)


def test_special_tokens_are_skipped_unless_they_are_asked_for(server):
    tokens = ids(server, "a<|im_start|>b")
    assert said(server, tokens)[0]["text"] == "ab"
    assert said(server, tokens, skip_special_tokens=False)[0]["text"] == "a<|im_start|>b"


def test_min_tokens_holds_off_eos_and_stop_tokens(server):
    eager = {"logit_bias": {0: 100, 9: 80}, "ignore_eos": False, "stop_token_ids": [9]}
    assert server.complete(PROMPT, **eager)["token_ids"] == [0]
    *before, last = server.complete(PROMPT, **eager, min_tokens=4)["token_ids"]
    assert (len(before), last, {0, 9} & set(before)) == (4, 0, set())


def test_chat_logprobs_have_the_bytes_of_each_token_and_the_scores_of_a_completion(server):
    tokens = ids(server, "€Z")
    reply = server.openai.chat.completions.create(
        model="tiny",
        messages=HELLO,
        temperature=0,
        logprobs=True,
        top_logprobs=3,
        extra_body=saying(tokens) | {"return_token_ids": True},
    )
    entries = reply.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries) == "€Z".encode()
    same = server.complete(reply.prompt_token_ids, **saying(tokens), logprobs=1)["logprobs"]
    assert [entry.logprob for entry in entries] == pytest.approx(same["token_logprobs"], abs=1e-4)
    for entry, top in zip(entries, same["top_logprobs"], strict=True):
        scores = [other.logprob for other in entry.top_logprobs]
        assert (len(scores), scores) == (3, sorted(scores, reverse=True))
        assert scores[0] == pytest.approx(max(top.values()), abs=1e-4)
    assert (
        chat(server, logprobs=True).json()["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        == []
    )


def test_log_probs_can_name_tokens_by_their_ids(server):
    choice = server.complete("a", max_tokens=2, return_tokens_as_token_ids=True)
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]


@pytest.mark.parametrize("as_ids", [False, True])
def test_each_of_several_prompts_gets_what_it_gets_alone(server, as_ids):
    prompts = ["a much longer prompt " * 4, "b", "middling"]
    prompts = [ids(server, prompt) for prompt in prompts] if as_ids else prompts
    fields = {"temperature": 1, "seed": 5, "n": 2, "max_tokens": 7}
    together = server.post(prompts, **fields).json()
    alone = [server.post(prompt, **fields).json() for prompt in prompts]
    assert [choice["index"] for choice in together["choices"]] == list(range(6))
    for name in ("prompt_token_ids", "token_ids", "text"):
        expected = [choice[name] for reply in alone for choice in reply["choices"]]
        assert [choice[name] for choice in together["choices"]] == expected
    for name in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert together["usage"][name] == sum(reply["usage"][name] for reply in alone)


@pytest.mark.parametrize("echo", [False, True])
def test_n_choices_compute_their_prompt_once_and_each_has_a_seed_that_repeats_it(server, echo):
    def prompt_rows():
        events = server.http.get("/debug/trace").json()["traceEvents"]
        steps = [event for event in events if event["name"] == "PROMPT_RECURRENT"]
        return {step["ts"] // 100: step["args"]["rows"] for step in steps}

    prompt, latest = [7 + echo, *range(10, 106)], max(prompt_rows(), default=0)
    reply = server.post(prompt, n=4, temperature=1, seed=11, echo=echo).json()
    rows = sum(rows for time, rows in prompt_rows().items() if time > latest + 1)
    assert rows == 97 + 3  # each choice computes its own last token
    assert reply["usage"]["prompt_tokens"] == 97
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert len({tuple(choice["token_ids"]) for choice in reply["choices"]}) == 4
    assert reply["choices"][0]["pdloop"]["seed"] == 11
    for choice in reply["choices"]:
        alone = server.complete(prompt, temperature=1, seed=choice["pdloop"]["seed"], echo=echo)
        assert alone["token_ids"] == choice["token_ids"]
        scores = alone["logprobs"]["token_logprobs"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": ["héllo", "x"], "echo": True}),
        (COMPLETIONS, {"prompt": "héllo", "presence_penalty": 1, "skip_special_tokens": False}),
        (CHAT, {"messages": [{"role": "user", "content": ""}], "min_p": 0.05}),
    ],
)
def test_streamed_choices_join_to_the_whole_ones_and_usage_comes_last(server, path, body):
    body |= {"n": 3, "seed": 2, "max_tokens": 60, "stop": list("AEIOU"), "return_token_ids": True}
    server.http.post(path, json=body)  # so that the two find the same in the cache
    whole = server.http.post(path, json=body).json()
    *chunks, last = streamed(server, path, body | {"stream_options": {"include_usage": True}})
    assert joined(chunks) == whole["choices"]
    assert len({len(choice["token_ids"]) for choice in whole["choices"]}) > 1
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert {chunk["usage"] for chunk in chunks} == {None}


def test_usage_can_run_along_with_a_stream(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "a", **GREEDY, "max_tokens": 3, "stream_options": options}
    chunks = streamed(server, COMPLETIONS, body)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]


@pytest.mark.parametrize("stream", [False, True])
def test_scoring_a_reply_gives_the_log_probs_and_depths_that_it_had(guarded, stream):
    prompt, exits = list(range(5, 25)), {"exit_threshold": 0.7, "min_loops": 1}
    reply = guarded.complete(prompt, max_tokens=30, **exits)
    text = prompt + reply["token_ids"][:-1]
    fields = exits | {"echo": True, "exit_from": 20, "max_tokens": 1, "stream": stream}
    with guarded.stream(text, **fields) as response:
        response.read()
        (scored,) = (next(events(response)) if stream else response.json())["choices"]
    depths = scored["prompt_exit_depths"] + scored["exit_depths"]
    assert depths == [None, *[4] * 19, *reply["exit_depths"]] and len(set(depths)) > 3
    expected = reply["logprobs"]["token_logprobs"]
    assert scored["logprobs"]["token_logprobs"][20:] == pytest.approx(expected, abs=1e-3)
    unscored = guarded.complete(text, echo=True, max_tokens=0, logprobs=None, **exits)
    assert unscored["prompt_exit_depths"] == [None, *[4] * 48]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"exit_from": 3, "echo": True}, "exit_from is 3; it must be the index of a prompt token"),
        ({"exit_from": -1, "echo": True}, "from 0 to 2"),
        ({"exit_from": 1}, "needs echo"),
    ],
)
def test_a_bad_exit_from_is_refused(guarded, fields, message):
    error = guarded.post([1, 2, 3], **fields).json()["error"]
    assert error["param"] == "exit_from" and message in error["message"]


def test_a_stop_string_cuts_a_round_of_drafts_at_the_token_that_completes_it(guarded):
    (token,) = guarded.http.post("/tokenize", json={"prompt": "a"}).json()["tokens"][-1:]
    say = partial(guarded.complete, [1], logit_bias={token: 100}, max_tokens=30)
    count_accepted = partial(guarded.count, "spec_decode_num_accepted_tokens")
    # Wrong drafts in earlier tests may have switched drafting off for a while.
    accepted = count_accepted()
    until(lambda: say() and count_accepted() > accepted)
    guarded.assert_nothing_held()
    accepted = count_accepted()
    for length in range(5, 9):  # a round has three tokens, so each of them is the last once
        choice = say(stop="a" * length)
        assert (choice["token_ids"], choice["text"]) == ([token] * length, "")
    until(lambda: count_accepted() > accepted)
