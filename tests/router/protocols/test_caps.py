"""Caps and cuts at their extremes, through a real cluster."""

import pytest

from router.protocols.prompts import PromptEncoder
from tests.support.serving.http import CHAT, HELLO, assert_refused


def test_a_cap_is_cut_only_while_an_eighth_of_the_context_is_left():
    cut = PromptEncoder(None, 10, 800).cut_to_room
    assert [cut([0] * length, 500) for length in (100, 700, 701)] == [500, 100, 500]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "field", "used"),
    [
        (CHAT, "messages", "total_tokens"),
        ("/v1/responses", "input", "total_tokens"),
        ("/v1/messages", "messages", None),
    ],
)
def test_a_conversation_with_a_large_cap_runs_to_the_end_of_the_context(guarded, path, field, used):
    def post(length):
        body = {field: [{"role": "user", "content": "x" * length}], "max_tokens": 32000}
        return guarded.http.post(path, json=body | {"ignore_eos": True})

    usage = post(210).json()["usage"]
    assert (usage[used] if used else sum(usage.values())) == 256
    assert post(230).status_code == 400


@pytest.mark.slow
def test_a_completions_cap_is_never_cut(guarded):
    assert_refused(guarded.post("x", max_tokens=32000), 400, "max_tokens", "context length")


@pytest.mark.slow
def test_a_top_p_of_0_is_greedy(server):
    greedy = server.complete("abc", max_tokens=20, temperature=0)["token_ids"]
    for top_p in (0, 1e-60):
        assert (
            server.complete("abc", max_tokens=20, temperature=5, top_p=top_p)["token_ids"] == greedy
        )
    body = {"input": HELLO, "max_output_tokens": 1, "temperature": 0.5, "top_p": 0}
    response = server.http.post("/v1/responses", json=body).json()
    assert (response["temperature"], response["top_p"]) == (0.5, 0)
