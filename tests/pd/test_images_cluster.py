"""Images on real clusters, through real clients."""

import base64
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from pdloop.api.requests import from_chats
from tests.support.models.seeing import Seeing, data_url, picture, saved, user
from tests.support.serving.cluster import events, serve, until

pytestmark = pytest.mark.slow

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY = {"temperature": 0, "max_tokens": 5, "ignore_eos": True, "return_token_ids": True}
IMAGE = picture(90, 41)
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    seeing = Seeing(folder := tmp_path_factory.mktemp("seeing"), "qwen3_5_moe")
    options = "--dtype", "float32", "--kv-tokens", 2048, "--prefill-tp", 2
    limits = "--limit-mm-per-prompt", '{"image": 3}', "--set", "router.image_timeout_s=1"
    limits += "--set", "router.max_body_bytes=100000"
    with serve(folder, *options, *limits, "--allowed-media-domains", "127.0.0.1") as running:
        running.seeing = seeing
        yield running


def chat(server, *messages, **fields):
    return server.http.post("/v1/chat/completions", json={"messages": messages, **GREEDY, **fields})


def test_choices_are_transformers_and_a_second_turn_encodes_nothing(server):
    images = [picture(70, 50, seed=7), picture(20, 60, seed=8)]
    first = user("Compare", *images, "in a few plain words, please.")
    before, reply = server.count("encoded_frames"), chat(server, first, n=2, logprobs=True).json()
    for choice in reply["choices"]:
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        server.seeing.assert_greedy(
            reply["prompt_token_ids"], images, choice["token_ids"], logprobs
        )
    again = chat(server, first, {"role": "assistant", "content": "No."}, user("Why?")).json()
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 80
    server.assert_nothing_held()
    assert server.count("encoded_frames") - before == 2


def test_every_api_takes_an_image_in_a_turn_and_in_a_result(server):
    def post(path, **body):
        response = server.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    url, text = data_url(IMAGE), {"type": "text", "text": "Look"}
    called = {"role": "assistant", "tool_calls": [CALL]}
    turns = [user(IMAGE, "Look"), called, user(IMAGE) | {"role": "tool", "tool_call_id": "a"}]
    expected = chat(server, *turns).json()
    tokens = expected["prompt_token_ids"]
    assert post("/tokenize", messages=turns)["tokens"] == tokens and len(tokens) > 2 * 40

    source = {
        "type": "base64",
        "media_type": "image/png",
        "data": base64.b64encode(saved(IMAGE)).decode(),
    }
    block, use = (
        {"type": "image", "source": source},
        {"type": "tool_use", "id": "a", "name": "look", "input": {}},
    )
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    contents = zip(["user", "assistant", "user"], [[block, text], [use], [result]], strict=True)
    messages = [{"role": role, "content": content} for role, content in contents]
    counted = server.anthropic.messages.count_tokens(model=server.model, messages=messages)
    usage = server.anthropic.messages.create(
        model=server.model, messages=messages, max_tokens=1
    ).usage
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens == len(tokens)
    assert usage.input_tokens <= 32

    part = {"type": "input_image", "image_url": url}
    items = [
        {"role": "user", "content": [part, text | {"type": "input_text"}]},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [part]},
    ]
    create = server.openai.responses.create
    first = create(model=server.model, input=items, max_output_tokens=2)
    later = create(
        model=server.model, input="And?", previous_response_id=first.id, max_output_tokens=2
    )
    assert first.usage.input_tokens == len(tokens)
    assert later.usage.input_tokens_details.cached_tokens >= len(tokens) - 32

    parts = [{"type": "image", "image": IMAGE}, text]
    (sent,) = from_chats([{"role": "user", "content": parts}, *turns[1:]], None, {})
    ours = post(sent.path, **sent.body | {"temperature": 0, "max_tokens": 1})
    assert ours["prompt_token_ids"] == tokens
    assert ours["choices"][0]["token_ids"] == expected["choices"][0]["token_ids"][:1]


@pytest.mark.parametrize(
    ("turn", "problem"),
    [
        (user(*[IMAGE] * 4), "messages.0: image 4 is over the limit of 3"),
        (user(b"junk"), "messages.0: image 1 is no whole file"),
        (user(IMAGE) | {"role": "system"}, "messages.0: image_url parts are not supported"),
        (
            {"role": "user", "content": [{"type": "input_image", "file_id": "a"}]},
            "messages.0: input_image",
        ),
    ],
    ids=lambda each: "",
)
def test_what_cannot_be_seen_is_a_400(server, turn, problem):
    response = chat(server, turn)
    assert response.status_code == 400 and response.json()["error"]["message"].startswith(problem)


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        other = (
            f"http://127.0.0.2:{self.server.server_port}/picture"  # this server, by another name
        )
        targets = {"/moved": "/picture", "/away": other, "/file": "file:///a.png", "/loop": "/loop"}
        self.send_response(302 if self.path in targets else 404 if self.path == "/gone" else 200)
        self.send_header("Location", targets.get(self.path, ""))
        self.end_headers()
        if self.path == "/slow":
            time.sleep(2)
        elif self.path in ("/picture", "/huge"):
            self.wfile.write(saved(IMAGE) + bytes(100_000 * (self.path == "/huge")))

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as running:
        running.asked = []
        running.socket.listen()  # its own backlog of 5 would make further clients wait a second
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()


def linked(host, path):
    url = f"http://127.0.0.1:{host.server_port}{path}"
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


def test_an_allowed_url_gives_what_its_file_does(server, host):
    replies = [chat(server, turn).json() for turn in (user(IMAGE), linked(host, "/moved"))]
    assert replies[0]["choices"][0]["token_ids"] == replies[1]["choices"][0]["token_ids"]
    assert host.asked == ["/moved", "/picture"]


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("/away", "is redirected to a URL of a host that --allowed-media-domains does not list"),
        ("/file", "is redirected to a URL that is neither HTTP"),
        ("/loop", "is redirected more than 5 times"),
        ("/gone", "could not be fetched: its host answered 404"),
        ("/huge", "takes the request's images over 100000 bytes"),
        ("/nothing", "is empty"),
    ],
)
def test_a_url_that_leads_to_no_allowed_image_is_a_400(server, host, path, problem):
    response = chat(server, linked(host, path))
    assert response.status_code == 400 and set(host.asked) == {path}
    assert response.json()["error"]["message"].startswith(f"messages.0: image 1 {problem}")


def test_slow_hosts_time_out_and_hold_up_no_other_request(server, host):
    with ThreadPoolExecutor(10) as clients:
        slow = [clients.submit(chat, server, linked(host, "/slow")) for _ in range(10)]
        until(lambda: len(host.asked) == 10)  # more than there are threads to parse bodies
        assert chat(server, user(IMAGE)).status_code == 200
    assert all("did not arrive within 1 s" in each.result().text for each in slow)


def shape(colour, draw):
    image = Image.new("RGB", (640, 240), "white")
    getattr(ImageDraw.Draw(image), draw)((220, 20, 420, 220), fill=colour)
    return image


def test_smolvlm_gives_transformers_replies_cold_cached_and_after_its_decode_worker_dies():
    """Images are scaled to a quarter of the usual tiles, which takes a fraction of the time."""
    size = {"longest_edge": 1024}
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, size=size)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32")
    red, blue = shape("red", "ellipse"), shape("blue", "rectangle")

    def theirs(content, count):
        parts = [
            {"type": "text", "text": each}
            if isinstance(each, str)
            else {"type": "image", "image": each}
            for each in content
        ]
        options = {"add_generation_prompt": True, "tokenize": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}], return_dict=True, **options
        )
        with torch.inference_mode():
            (tokens,) = model.generate(**inputs, max_new_tokens=count, eos_token_id=None).tolist()
        return tokens[:-count], tokens[-count:]

    options = (
        "--dtype",
        "float32",
        "--kv-tokens",
        2048,
        "--mm-processor-kwargs",
        json.dumps({"size": size}),
    )
    with serve(SMOLVLM, *options, "--set", "cluster.restart_backoff_s=0") as server:
        one, two = (
            (red, "What colour is the shape, and what is it called?"),
            (red, "Or this?", blue, "Describe both."),
        )
        expected = theirs(one, 5)
        for is_cached in (False, True):
            reply = chat(server, user(*one)).json()
            assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) == expected
            assert (reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 190) == is_cached

        prompt, expected = theirs(two, 24)
        body, tokens = {"messages": [user(*two)], **GREEDY, "max_tokens": 24, "stream": True}, []
        assert (
            server.http.post("/tokenize", json={"messages": body["messages"]}).json()["tokens"]
            == prompt
        )
        (decode,) = server.workers("decode")
        with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
            for event in events(response):
                for choice in event["choices"] if event != "[DONE]" else ():
                    if choice.get("token_ids") and not tokens:
                        server.kill(decode)
                    tokens += choice.get("token_ids") or ()
                    resumes = choice.get("pdloop", {}).get("resumes")
        assert (tokens, resumes) == (expected, 1)
        server.wait_until_whole()
