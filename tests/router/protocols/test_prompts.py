"""Templates, defaults and the tokenizer's routes, through a real socket."""

import pytest
import transformers

from tests.support.models.checkpoints import CHATML, VOCAB
from tests.support.serving.http import HELLO, assert_refused, chat, ids


def text_of(server, tokens):
    return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def rendered(server, **fields):
    """The prompt of a chat, which /tokenize must agree with."""
    tokens = chat(server, **fields).json()["prompt_token_ids"]
    told = server.http.post("/tokenize", json={"messages": HELLO} | fields).json()
    assert told["tokens"] == tokens
    return text_of(server, tokens)


def test_tokenize_and_detokenize_agree_with_transformers(server, tiny):
    text, tokenizer = "<|im_start|>é a", transformers.PreTrainedTokenizerFast.from_pretrained(tiny)
    told = server.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    tokens, names = tokenizer.encode(text), tokenizer.tokenize(text)
    assert told == {"count": 5, "max_model_len": 8192, "tokens": tokens, "token_strs": names}
    assert text_of(server, tokens) == text
    assert (ids(server, ""), text_of(server, [])) == ([], "")
    assert len(ids(server, "x" * 20000)) == 20000  # a client may count what would not fit


def test_later_turns_have_the_ids_of_a_cold_prompt(server):
    messages = []
    for number in range(4):  # /tokenize keeps nothing
        messages.append({"role": "user", "content": f"{number} é<|im_end|> and so on" * 20})
        rendered(server, messages=messages)
        messages.append({"role": "assistant", "content": "So."})


@pytest.mark.parametrize("token", [-1, VOCAB, 10**30])
def test_a_bad_id_in_a_remembered_piece_is_refused_each_time(server, token):
    for _ in range(2):
        refused = server.http.post("/v1/completions", json={"prompt": [token] + [1] * 2000})
        assert_refused(refused, 400, "prompt", "vocabulary")


def test_tokenizer_info_has_the_special_tokens_and_the_template(server):
    info = server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("<|endoftext|>", CHATML)
    assert info["tokenizer_class"]


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("/tokenize", {}, "prompt", "either"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "prompt", "either"),
        ("/tokenize", {"prompt": "x" * (2**18 + 1)}, "prompt", "262144"),
        ("/tokenize", {"messages": HELLO, "tools": [{}]}, "tools", "tools.0.function"),
        ("/detokenize", {"tokens": [1] * (2**18 + 1)}, "tokens", "262144"),
        *[("/detokenize", {"tokens": [1, t]}, "tokens", "vocabulary") for t in (-1, VOCAB, 10**30)],
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body_for_the_tokenizer_is_a_400(server, path, body, param, words):
    assert_refused(server.http.post(path, json=body), 400, param, words)


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant"])
def test_text_parts_equal_the_plain_string_and_are_joined_in_order(server, role):
    def prompt(content):
        return rendered(server, messages=[{"role": role, "content": content}])

    one, two = ({"type": "text", "text": text} for text in ("one", "two"))
    assert prompt([one]) == prompt("one")
    assert prompt([one, two]) == prompt("one\ntwo")
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    refused = chat(server, messages=[{"role": role, "content": [one, image]}])
    assert_refused(refused, 400, "messages", "image_url parts are not supported")


def test_the_last_turn_can_be_left_closed_or_be_continued(server):
    assert rendered(server).endswith("Hello<|im_end|>\n<|im_start|>assistant\n")
    assert rendered(server, add_generation_prompt=False).endswith("Hello<|im_end|>\n")
    assert rendered(server, continue_final_message=True).endswith("Hello")


@pytest.mark.slow
def test_a_template_of_the_servers_gets_the_requests_variables(guarded):
    assert rendered(guarded) == "plain: Hello"
    assert rendered(guarded, chat_template_kwargs={"tone": "warm"}) == "warm: Hello"
    assert "tone" in guarded.http.get("/tokenizer_info").json()["chat_template"]


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "tools"])
def test_variables_cannot_replace_the_template_or_its_input(server, name):
    refused = chat(server, chat_template_kwargs={name: "{{ 7 * 7 }}"})
    assert_refused(refused, 400, "chat_template_kwargs", name)


@pytest.mark.slow
def test_defaults_come_from_the_models_generation_config(guarded):
    def tokens(**fields):
        return guarded.complete("abc", seed=4, max_tokens=40, **fields)["token_ids"]

    model = {"temperature": 0.5, "top_k": 20, "repetition_penalty": 1.5}
    assert tokens(temperature=None) == tokens(**model)
    for name, neutral in {"temperature": 1, "top_k": 0, "repetition_penalty": 1}.items():
        assert tokens(**model | {name: neutral}) != tokens(**model)


@pytest.mark.slow
def test_a_model_can_be_looked_up_by_its_name(guarded):
    assert guarded.openai.models.retrieve(guarded.model).max_model_len == 256
    assert_refused(guarded.http.get("/v1/models/other"), 404, "model", "does not exist")
