"""The HTTP API, through a real socket and a real cluster."""

from email.utils import parsedate_to_datetime

import openai
import pytest
import transformers

from router.protocols.chat.body import ChatBody
from router.protocols.completions.body import CompletionBody
from tests.support.models.checkpoints import VOCAB, logprobs_after
from tests.support.serving.cluster import events
from tests.support.serving.http import CHAT, COMPLETIONS, HELLO, assert_refused, chat

OUTSIDE = -1, VOCAB, 10**30


def test_a_streamed_completion_joins_to_the_whole_one(server):
    options = {"model": "tiny", "prompt": "héllo", "max_tokens": 40, "seed": 3, "logprobs": 2}
    options["extra_body"] = {"ignore_eos": True, "return_token_ids": True}
    whole = server.openai.completions.create(**options)
    *chunks, last = server.openai.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    choice, parts = whole.choices[0], [chunk.choices[0] for chunk in chunks]

    assert "".join(part.text for part in parts) == choice.text
    assert [token for part in parts for token in part.token_ids] == choice.token_ids
    assert [part.logprobs.text_offset[0] for part in parts] == choice.logprobs.text_offset
    assert [part.finish_reason for part in parts] == [None] * 39 + ["length"]
    assert parts[0].prompt_token_ids == choice.prompt_token_ids
    assert choice.exit_depths == [1] * 40
    assert (last.choices, last.usage) == ([], whole.usage)
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (6, 46)
    handoff = {"prefill": "prefill-0", "decode": "decode-1", "transferred_tokens": 6}
    handoff["loaded_tokens"] = {"peer": 0, "host": 0, "disk": 0}
    handoff["weight_version"] = "default"
    assert parts[-1].pdloop == choice.pdloop == handoff | {"resumes": 0, "seed": 3}


def test_a_streamed_chat_joins_to_the_whole_one(server, tiny):
    options = {"model": "tiny", "messages": HELLO, "max_completion_tokens": 30, "seed": 1}
    whole = server.openai.chat.completions.create(**options, extra_body={"return_token_ids": True})
    chunks = list(server.openai.chat.completions.create(**options, stream=True))

    text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert text == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == whole.choices[0].message.role == "assistant"
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tiny)
    rendered = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)
    assert whole.prompt_token_ids == rendered["input_ids"]


def test_a_stream_ends_with_done(server):
    with server.stream([5], max_tokens=2) as response:
        assert response.headers["content-type"] == "text/event-stream"
        assert list(events(response))[2:] == ["[DONE]"]


def test_text_and_its_token_ids_are_the_same_prompt(server):
    by_text = server.complete("some words", seed=1)
    assert server.complete(by_text["prompt_token_ids"], seed=1) == by_text
    assert server.complete(["some words"], seed=1) == by_text


def test_the_reported_seed_repeats_a_sampled_reply(server):
    first, second = (server.complete("a", temperature=1) for _ in range(2))
    assert first["token_ids"] != second["token_ids"]
    assert server.complete("a", temperature=1, seed=first["pdloop"]["seed"]) == first


def test_logprobs_are_those_of_the_unmodified_logits(server, tiny):
    choice = server.complete([9, 8, 7], temperature=1.7, top_k=30, seed=2, logprobs=3)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    expected = logprobs_after(model, [9, 8, 7], choice["token_ids"])
    logprobs = choice["logprobs"]
    chosen = expected[range(16), choice["token_ids"]].tolist()
    assert logprobs["token_logprobs"] == pytest.approx(chosen, abs=1e-3)
    best = [max(top.values()) for top in logprobs["top_logprobs"]]
    assert best == pytest.approx(expected.amax(dim=1).tolist(), abs=1e-3)
    assert all(
        t in top for t, top in zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True)
    )


@pytest.mark.slow
def test_eos_stops_a_request_unless_it_is_ignored(server):
    sampled = {"temperature": 100, "seed": 0, "max_tokens": 1500}
    tokens = server.complete([5], **sampled)["token_ids"]
    stopped = server.complete([5], **sampled, ignore_eos=False)
    assert stopped["token_ids"] == tokens[: tokens.index(0) + 1]
    assert (stopped["finish_reason"], len(tokens)) == ("stop", 1500)


def test_a_request_may_be_done_at_its_first_token(server):
    one = server.complete("abc", max_tokens=1)
    assert (len(one["token_ids"]), one["finish_reason"]) == (1, "length")
    stopped = server.complete("abc", stop_token_ids=one["token_ids"])
    assert (stopped["text"], stopped["finish_reason"]) == ("", "stop")


@pytest.mark.slow
def test_a_chat_without_max_tokens_may_run_to_the_end_of_the_context(server):
    messages = [{"role": "user", "content": "x" * 8140}]
    reply = chat(server, messages=messages, max_tokens=None, ignore_eos=True).json()
    assert reply["usage"]["total_tokens"] == 8192


@pytest.mark.slow
@pytest.mark.parametrize(("path", "kind"), [(COMPLETIONS, CompletionBody), (CHAT, ChatBody)])
def test_null_in_any_field_is_the_same_as_leaving_it_out(server, path, kind):
    def choice(body):
        (found,) = server.http.post(path, json=body).json()["choices"]
        return found | {"pdloop": None}

    required = {"prompt": "abc"} if path == COMPLETIONS else {"messages": HELLO}
    # Any one of these may go, and the reply is still short and the same each time.
    steady = {"seed": 1, "temperature": 0, "max_tokens": 4, "stop_token_ids": list(range(100))}
    for name in kind.model_fields.keys() - required.keys() | kind.unsupported.keys():
        body = required | {key: value for key, value in steady.items() if key != name}
        assert choice(body | {name: None}) == choice(body), name


def test_neutral_and_unknown_fields_change_nothing(server):
    neutral = {"best_of": 1, "stop": [], "tools": [], "response_format": {"type": "text"}}
    expected = server.complete("abc", seed=1)
    for _ in range(2):
        assert server.complete("abc", seed=1, **neutral, my_tag="x") == expected
    assert server.log.count("my_tag") == 1


def test_a_developer_message_is_a_system_message(server):
    system, developer = (
        chat(server, messages=[{"role": role, "content": "Be brief."}]).json()["prompt_token_ids"]
        for role in ("system", "developer")
    )
    assert system == developer


def test_cached_tokens_are_the_prompt_work_saved_and_decode_reads_only_the_rest(server):
    def counts(prompt, **fields):
        reply = server.post(prompt, **fields).json()
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached, reply["choices"][0]["pdloop"]["transferred_tokens"]

    prompt = list(range(100, 164))
    assert counts(prompt) == (0, 64)
    assert counts(prompt) == (48, 16)  # the last token is always computed
    assert counts([*prompt, 5]) == (64, 1)
    assert counts([*prompt[:40], 5]) == (32, 9)
    assert counts(prompt, echo=True) == (0, 64)


def test_scoring_as_lm_eval_does_gives_an_entry_for_each_token_and_then_the_output(server, tiny):
    prompts = [[9, 8, 7, 6], [5]]
    reply = server.openai.completions.create(
        model="tiny", prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0, seed=1234
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        rows = logprobs_after(model, prompt[:1], [*prompt[1:], 0])
        expected = [None, *(float(row[t]) for row, t in zip(rows, prompt[1:], strict=False))]
        assert choice.logprobs.token_logprobs == pytest.approx(
            [*expected, float(rows[-1].max())], abs=1e-3
        )


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_token_of_the_prompt_but_the_first(server, tiny, max_tokens):
    text = "Grüße! " * 15  # several chunks
    choice = server.complete(text, echo=True, logprobs=1, max_tokens=max_tokens)
    tokens, logprobs = choice["prompt_token_ids"] + choice["token_ids"], choice["logprobs"]
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    expected = logprobs_after(model, tokens[:1], tokens[1:])

    assert len(choice["token_ids"]) == max_tokens
    assert choice["text"].startswith(text)
    assert {len(column) for column in logprobs.values()} == {len(tokens)}
    assert logprobs["text_offset"][:6] == [0, 1, 2, 3, 3, 4]
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    scores = expected[range(len(expected)), tokens[1:]].tolist()
    assert logprobs["token_logprobs"][1:] == pytest.approx(scores, abs=1e-3)
    best = [max(top.values()) for top in logprobs["top_logprobs"][1:]]
    assert best == pytest.approx(expected.amax(dim=1).tolist(), abs=1e-3)


@pytest.mark.parametrize("logprobs", [None, 0])
def test_a_streamed_echo_joins_to_the_whole_one(server, logprobs):
    prompt = server.complete("<|im_start|>é")["prompt_token_ids"]
    whole = server.complete(prompt, echo=True, logprobs=logprobs)
    with server.stream(prompt, echo=True, logprobs=logprobs) as response:
        parts = [event["choices"][0] for event in events(response) if event != "[DONE]"]
    assert "".join(part["text"] for part in parts) == whole["text"]
    assert whole["text"] == "<|im_start|>é" + server.complete(prompt)["text"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "fields", "param", "words"),
    [
        ([1] * 8192, {}, "prompt", "8192 tokens"),
        ([1] * 8000, {"max_tokens": 193}, "max_tokens", "8192 tokens"),
        ("x" * 3_000_000, {}, "prompt", "8192 tokens"),
        ("x", {"max_tokens": 10**30}, "max_tokens", "8192 tokens"),
        ("", {}, "prompt", "empty"),
        ([], {}, "prompt", "empty"),
        ([-1], {}, "prompt", "vocabulary"),
        ([VOCAB], {}, "prompt", "vocabulary"),
        ([10**30], {}, "prompt", "vocabulary"),
        ([1.5], {}, "prompt", "token ids"),
        (None, {}, "prompt", "required"),
        (["a", ""], {}, "prompt", "prompt 1: the prompt is empty"),
        ([[1], [1, VOCAB]], {}, "prompt", "prompt 1: token id 259"),
        (["a", 1], {}, "prompt", "token ids"),
        *[("x", {"stop_token_ids": [t]}, "stop_token_ids", "vocabulary") for t in OUTSIDE],
        *[("x", {"logit_bias": {t: 1}}, "logit_bias", "vocabulary") for t in OUTSIDE],
        ("x", {"logit_bias": {"a": 1}}, "logit_bias", "token ids"),
        ("x", {"logit_bias": {1: 101}}, "logit_bias", "100"),
        ("x", {"n": 0}, "n", "1"),
        ("x", {"min_tokens": 17}, "min_tokens", "max_tokens is 16"),
        ("x", {"min_tokens": 1, "stop_token_ids": [*range(VOCAB)]}, "min_tokens", "does not stop"),
        ("x", {"stop": ["a"] * 65}, "stop", "64"),
        ("x", {"presence_penalty": 3}, "presence_penalty", "2"),
        ("x", {"repetition_penalty": 0}, "repetition_penalty", "0.01"),
        ("x", {"response_format": {"type": "xml"}}, "response_format", "json_object"),
        ("x", {"max_tokens": 0}, "max_tokens", "1"),
        ("x", {"max_tokens": True}, "max_tokens", "integer"),
        ("x", {"temperature": -1}, "temperature", "0"),
        ("x", {"top_p": -0.1}, "top_p", "0"),
        ("x", {"thinking_token_budget": 5}, "thinking_token_budget", "not supported"),
        ("x", {"seed": 2**64}, "seed", "less than"),
        ("x", {"max_loops": 2}, "max_loops", "from 1 to the model's 1"),
        ("x", {"min_loops": 2}, "min_loops", "from 1 to max_loops"),
        ("x", {"exit_threshold": 0.5}, "exit_threshold", "no exit gate"),
        ("x", {"exit_threshold": 2}, "exit_threshold", "from 0 to 1"),
        ("x", {"tools": [{}]}, "tools", "not supported"),
        ("x", {"total_ut_steps": 2}, "total_ut_steps", "not supported"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_a_400_before_any_stream(server, prompt, fields, param, words, stream):
    assert_refused(server.post(prompt, **fields, stream=stream), 400, param, words)


@pytest.mark.parametrize(
    "messages",
    [
        [],
        "hi",
        [{"role": "user"}],
        [{"role": "user", "content": [{"type": "image_url", "text": "x"}]}],
        [{"role": "assistant", "content": "", "tool_calls": [{}]}],
        HELLO * 20000,
    ],
    ids=lambda messages: str(messages)[:50],
)
def test_bad_messages_are_a_400(server, messages):
    assert_refused(chat(server, messages=messages), 400, "messages", "messages")


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud8"}', b'{"top_p": NaN}', b"[" * 9999],
    ids=lambda body: str(body[:20]),
)
def test_a_body_that_is_no_json_object_is_a_400(server, body):
    assert_refused(server.http.post("/v1/completions", content=body), 400, None, "JSON")


def test_other_refusals_have_the_same_shape(server):
    assert_refused(server.post("x" * 17 * 2**20), 413, None, str(16 * 2**20))
    assert_refused(server.http.get("/v1/nothing"), 404, None, "/v1/nothing")
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        server.openai.completions.create(model="other", prompt="x")


def test_cluster_shows_the_resolved_settings_and_each_worker(server):
    state = server.http.get("/cluster").json()
    assert state.keys() == {"version", "settings", "routers", "workers"}
    settings = state["settings"]
    assert (settings["device"], settings["max_model_len"]) == ("cpu", 8192)
    assert settings["port"] == server.http.base_url.port
    idle = {"state": "ready", "requests": 0, "pages_used": 0, "pages_total": 512, "leases": 0}
    for worker, role in zip(state["workers"], ["prefill", "decode"], strict=True):
        own = {"role": role, "id": worker["id"], "pid": worker["pid"], "host": "localhost"}
        assert worker.pop("tiers").keys() == {"pool"}
        assert worker == idle | own | {"pids": [worker["pid"]]}


def test_every_reply_has_one_date(server):
    for path in ("/health", "/no-such-route"):
        (date,) = server.http.get(path).headers.get_list("date")
        assert parsedate_to_datetime(date).tzname() == "UTC"
