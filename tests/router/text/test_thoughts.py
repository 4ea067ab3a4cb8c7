"""How a generation treats a thought, whatever the size of its tokens."""

from dataclasses import replace

import pytest

from router.dispatch.generation import Generation
from router.text.conversation import Tool, ToolOffer
from router.text.detokenizer import Detokenizer
from router.text.events import fold
from router.text.markers import THOUGHT_MARKERS
from router.text.parsers.reply_parser import FORMS, ReplyParser, Thought
from router.text.stop_strings import StopStrings
from stage.api import FinishReason, Output, Token
from tests.support.serving.agents import call
from tests.support.serving.scripted import REQUEST


def generate(text, size, parser, stops=(), finish=FinishReason.LENGTH):
    """Return the folded events and the reason for finishing. A token has `size` characters."""
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    detokenizer = Detokenizer(lambda tokens: "".join(pieces[token] for token in tokens), ())
    request = replace(REQUEST, params=replace(REQUEST.params, stop_token_ids=()))
    generation, events = Generation(request, [], detokenizer, StopStrings(stops), parser), []
    for token in range(len(pieces)):
        reason = finish if token == len(pieces) - 1 else None
        delta = generation.add_output(Output("r", Token(token, 1, 0.0), reason), 0.0)
        events += delta.events
        if delta.finish_reason:
            break
    return fold(events), delta.finish_reason


@pytest.mark.parametrize("size", [1, 3, 7, 100])
@pytest.mark.parametrize("markers", THOUGHT_MARKERS, ids=lambda markers: markers.opening)
@pytest.mark.parametrize("stop", ["END", "\n", "<", "["])
def test_stop_strings_apply_only_after_the_thought(size, markers, stop):
    text = f"\n{markers.opening}\na{stop}b\n{markers.closing}\n\nc{stop}d"
    parser = ReplyParser(Thought.OPTIONAL, FORMS[0], ToolOffer(), markers=markers)
    assert generate(text, size, parser, [stop]) == ((f"a{stop}b", "c", {}), FinishReason.STOP)


@pytest.mark.parametrize("size", [1, 100])
def test_stop_strings_apply_from_the_start_if_no_thought_begins(size):
    parser = ReplyParser(Thought.OPTIONAL, FORMS[0], ToolOffer())
    assert generate(" <thing", size, parser, ["th"]) == (("", " <", {}), FinishReason.STOP)


@pytest.mark.parametrize(("finish", "calls"), [(FinishReason.STOP, 1), (FinishReason.LENGTH, 0)])
def test_a_call_in_a_thought_counts_only_if_the_model_ends_its_turn_with_it(finish, calls):
    parser = ReplyParser(Thought.OPEN, FORMS[0], ToolOffer((), [Tool("g", {}, False, "")]))
    reply, _ = generate(f"Hm.{call('g')}", 2, parser, finish=finish)
    assert (reply.reasoning, len(reply.calls)) == ("Hm." + call("g") * (1 - calls), calls)
