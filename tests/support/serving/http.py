"""For tests of the HTTP API on the tiny tokenizer, which has a token for each byte."""

import json
from collections import defaultdict

from tests.support.serving.cluster import events

HELLO = [{"role": "user", "content": "Hello"}]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def chat(server, **fields):
    body = {"messages": HELLO, "max_tokens": 6, "temperature": 0, "return_token_ids": True}
    return server.http.post(CHAT, json=body | fields)


def ids(server, text):
    return server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]


def saying(tokens):
    """Fields that make any model say these tokens: each leads until its repeat is penalised."""
    assert len(set(tokens)) == len(tokens) <= 6
    biases = {token: 100 - 15 * place for place, token in enumerate(tokens)}
    return {"logit_bias": biases, "repetition_penalty": 100, "max_tokens": len(tokens)}


def assert_refused(response, status, param, words):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["param"] == param
    assert words in error["message"]


def streamed(server, path, body):
    """The chunks of a stream that ends well."""
    with server.http.stream("POST", path, json=body | {"stream": True}) as response:
        *chunks, last = events(response)
    assert last == "[DONE]"
    return chunks


def joined(chunks):
    """The choices that a client builds from chunks."""
    choices = defaultdict(dict)
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        assert not choices[choice["index"]].get("finish_reason")
        parts = {"message" if name == "delta" else name: part for name, part in choice.items()}
        _extend(choices[choice["index"]], parts)
    return [choices[index] for index in range(len(choices))]


def _extend(whole, parts):
    for name, part in parts.items():
        if isinstance(part, dict):
            _extend(whole.setdefault(name, {}), part)
        elif isinstance(part, str | list) and whole.get(name) is not None:
            whole[name] = whole[name] + part
        else:
            whole[name] = whole.get(name) if part is None else part


def named_events(server, path, body):
    """The events of a stream that names each one, as Responses and Messages do."""
    response = server.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    *frames, rest = response.text.split("\n\n")
    assert not rest
    frames = [frame for frame in frames if not frame.startswith(":")]
    found = [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]
    assert [frame.partition("\n")[0] for frame in frames] == [f"event: {e['type']}" for e in found]
    return found
