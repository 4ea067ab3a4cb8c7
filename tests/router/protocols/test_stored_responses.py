"""Stored responses through a real cluster, with OpenAI's library."""

import openai
import pytest

from tests.support.serving.agents import WEATHER
from tests.support.serving.http import assert_refused

pytestmark = pytest.mark.slow

PATH = "/v1/responses"
HELLO, MORE = {"role": "user", "content": "Hello"}, {"role": "user", "content": "Go on."}
FUNCTION = {"type": "function", **WEATHER}
CUSTOM = {"type": "custom", "name": WEATHER["name"]}


def create(server, **fields):
    return server.openai.responses.create(**{"model": "tiny", "max_output_tokens": 4} | fields)


def assert_same_prompt(first, second):
    """The second was sent after the first, so it finds every full page of the prompt cached."""
    tokens = first.usage.input_tokens
    assert second.usage.input_tokens == tokens
    assert second.usage.input_tokens_details.cached_tokens == (tokens - 1) // 16 * 16


@pytest.mark.parametrize(("tool", "is_streamed"), [(FUNCTION, True), (CUSTOM, False)])
def test_ids_give_the_prompt_that_the_items_themselves_give(scripted, tool, is_streamed):
    ask = {"model": "scripted", "tools": [tool], "extra_body": scripted.says["thought"]}
    responses = scripted.openai.responses
    first = responses.create(input="Hello", instructions="Be brief.", stream=is_streamed, **ask)
    first = [*first][-1].response if is_streamed else first
    assert responses.retrieve(first.id) == first and first.store
    _, _, call = first.output
    assert call.type == ("function_call" if tool is FUNCTION else "custom_tool_call")
    result = {"type": f"{call.type}_output", "call_id": call.call_id, "output": "Rain."}
    sent = responses.create(input=[HELLO, *first.output, result], **ask)
    for kind in {"type": "item_reference"}, {"type": None}, {}:
        references = [kind | {"id": item.id} for item in first.output]
        assert_same_prompt(sent, responses.create(input=[HELLO, *references, result], **ask))
    chained = responses.create(input=[result], previous_response_id=first.id, **ask)
    assert_same_prompt(sent, chained)
    assert (chained.previous_response_id, chained.instructions) == (first.id, None)


def test_a_chain_outlives_its_earlier_responses(server):
    last, history = create(server, input=[HELLO]), [HELLO]
    for _ in range(3):
        history += [*last.output, MORE]
        sent = create(server, input=history, store=False)
        earlier, last = last, create(server, input=[MORE], previous_response_id=last.id)
        assert_same_prompt(sent, last)
        server.openai.responses.delete(earlier.id)
    sent = create(server, input=[*history, *last.output])
    assert_same_prompt(sent, create(server, input=[], previous_response_id=last.id))


def test_what_is_deleted_or_not_stored_is_a_404_that_names_it(scripted):
    ask = {"model": "scripted", "input": "Hi", "extra_body": scripted.says["prose"]}
    deleted, unstored = (scripted.openai.responses.create(**ask, store=s) for s in (True, False))
    answer = {"id": deleted.id, "object": "response.deleted", "deleted": True}
    assert scripted.http.delete(f"{PATH}/{deleted.id}").json() == answer
    assert unstored.store is False
    for gone in deleted, unstored:
        for method in "GET", "DELETE":
            assert_refused(scripted.http.request(method, f"{PATH}/{gone.id}"), 404, None, gone.id)
        body = {"input": [{"id": (item_id := gone.output[0].id)}], "stream": True}
        assert_refused(scripted.http.post(PATH, json=body), 404, "input", item_id)
        with pytest.raises(openai.NotFoundError, match=gone.id) as caught:
            scripted.openai.responses.create(**ask, previous_response_id=gone.id)
        assert caught.value.code == "previous_response_not_found"


def test_a_stored_response_is_not_streamed_again(server):
    with pytest.raises(openai.BadRequestError, match="stream"):
        server.openai.responses.retrieve(create(server, input="Hi").id, stream=True)


def test_a_tools_picture_is_stored_as_the_note_that_replaces_it(server):
    picture = {"type": "input_image", "image_url": "A" * 2**20}
    result = {"type": "function_call_output", "output": [picture], "status": "failed"}
    history = [HELLO, result, {"role": "user", "content": [picture]}]
    first = create(server, input=history)
    sent = create(server, input=[*history, *first.output, MORE])
    assert_same_prompt(sent, create(server, input=[MORE], previous_response_id=first.id))


@pytest.mark.parametrize(
    ("padding", "status", "words"),
    [
        ({"user": "x" * (2**24 - 5000)}, 413, "limit of 16777216 bytes"),
        ({"user": [0] * (2**19 - 500)}, 400, "limit of 524288 values"),
        ({"input": [{"type": "reasoning"}] * 16200}, 400, "limit of 16384 items"),
    ],
    ids=["bytes", "values", "items"],
)
def test_stored_items_count_against_the_limits_of_a_body(server, padding, status, words):
    first = create(server, input=[HELLO, *[{"type": "reasoning"}] * 200])
    body = {"input": "Hi", "previous_response_id": first.id} | padding
    refused = server.http.post(PATH, json=body)
    assert refused.status_code == status and words in refused.json()["error"]["message"]


def test_an_error_gives_the_place_in_the_input_that_was_sent(server):
    picture = {"role": "user", "content": [{"type": "input_image"}]}
    body = {"input": [MORE, picture], "previous_response_id": create(server, input="Hi").id}
    assert_refused(server.http.post(PATH, json=body), 400, "input", "input.1: input_image")
