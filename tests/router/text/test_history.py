"""Whatever the template, no text is lost or refused, and a longer chat keeps its prefix.

`PDLOOP_TEMPLATE_EXAMPLES=10000` runs that many seeded chats, spread over the templates.
"""

import os
import random
import re
from contextlib import suppress
from itertools import count, pairwise

import pytest
import transformers

from router.errors import ApiError
from router.text.conversation import Conversation, ToolOffer
from router.text.templates import chat_renderer
from router.text.templates.chat_renderer import ChatRenderer
from router.text.templates.chat_template import ChatTemplate
from tests.support import SHARED

TEMPLATES = sorted(path.stem for path in (SHARED / "templates").glob("*.jinja"))
EXAMPLES = int(os.environ.get("PDLOOP_TEMPLATE_EXAMPLES", "380"))
WORD = re.compile(r"w\d+w")
SYSTEM_ROLES = "system", "developer"
SCHEMAS = [{"type": "string"}, {"type": ["integer", "null"]}, {"anyOf": [{"type": "null"}]}, True]


@pytest.fixture(scope="module")
def load(tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)

    def load(name):
        if "{" not in name and name not in TEMPLATES:
            pytest.skip(f"the template {name} is not beside this clone")
        source = name if "{" in name else (SHARED / "templates" / f"{name}.jinja").read_text()
        template = ChatTemplate(tokenizer, source)
        return template, ChatRenderer(template, None, None)

    return load


def turn(role, text, *arguments):
    functions = [{"name": "f", "arguments": {"key": each}} for each in arguments]
    calls = [{"id": "abcdefghi", "type": "function", "function": each} for each in functions]
    fields = {"tool_call_id": "abcdefghi"} if role == "tool" else {}
    return {"role": role, "content": text} | fields | ({"tool_calls": calls} if calls else {})


def tool(schema, **fields):
    parameters = {"type": "object", "properties": {"key": schema}}
    return {"type": "function", "function": {"name": "f", **fields, "parameters": parameters}}


def prompt(renderer, turns, tools=(), **options):
    return renderer.render(Conversation(turns, tools=ToolOffer(tools), **options)).text


def random_chat(rng, steps=(1, 6)):
    """Return turns in any order and tools. Each text is a word of its own."""
    words = (f"w{number}w" for number in count())
    turns = [turn("system", next(words)) for _ in range(rng.choice([0, 1, 1, 2]))]
    turns += [turn("user", next(words))] * (rng.random() < 0.8)
    for kind in rng.choices(
        ["user", "assistant", "call", "system", "developer", "tool", "empty"],
        [5, 5, 6, 2, 1, 0.5, 0.5],
        k=rng.randint(*steps),
    ):
        if kind == "call":
            text, calls = rng.choice(["", next(words)]), rng.choice([1, 1, 2])
            turns.append(turn("assistant", text, *(next(words) for _ in range(calls))))
            turns += [turn("tool", next(words)) for _ in range(calls * (rng.random() < 0.9))]
        else:
            turns.append(turn("assistant", "") if kind == "empty" else turn(kind, next(words)))
    described = rng.choice([{}, *[{"description": next(words)}] * 3])
    return turns, [tool(rng.choice(SCHEMAS), **described)] * (rng.random() < 0.7)


def unmended(template, turns, tools):
    turns = [each | {"role": "system"} if each["role"] == "developer" else each for each in turns]
    with suppress(ApiError):
        return template.render(turns, tools=tools)
    return ""


def is_faithful(text, turns, tools):
    """Tell whether a prompt has every word, and those of the turns in their order."""
    found, said = WORD.findall(text), WORD.findall(str(turns))
    is_whole = bool(text) and set(found) == {*said, *WORD.findall(str(tools))}
    return is_whole and [word for word in found if word in said] == said


def has_late_system_turn(turns):
    return any(
        before["role"] not in SYSTEM_ROLES and after["role"] in SYSTEM_ROLES
        for before, after in pairwise(turns)
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_is_kept_whole_and_mended_only_where_it_must_be(load, name):
    template, renderer = load(name)
    knows_calls = "described" not in renderer.summary
    # Gemma 3 refuses late system turns, but lets one through where the assistant's would stand.
    late = [turn(role, f"w{n}w") for n, role in enumerate(["user", "assistant", "system", "user"])]
    takes_late_system = is_faithful(unmended(template, late, ()), late, ())
    for seed in range(-(-EXAMPLES // len(TEMPLATES))):
        turns, tools = random_chat(random.Random(f"{name} {seed}"))
        ours, theirs = prompt(renderer, turns, tools), unmended(template, turns, tools)
        assert set(WORD.findall(ours)) == set(WORD.findall(str([turns, tools]))), seed
        if "abcdefghi" in str(turns) and not knows_calls:
            continue  # the template's own prompt is no measure for calls that are written as text
        if has_late_system_turn(turns) and not takes_late_system:
            continue  # nor for a turn that changes its role
        # gpt-oss's template passes text beside a call off as a thought, and later drops it.
        is_moved = name == "gpt_oss" and any(t["content"] and "tool_calls" in t for t in turns)
        if is_faithful(theirs, turns, tools) and (knows_calls or not tools) and not is_moved:
            assert ours == theirs, seed
        for length in range(1, len(turns)):
            if turns[length]["role"] != "assistant" or turns[length - 1]["role"] == "assistant":
                continue  # the shorter chat was no request for this reply
            shorter = unmended(template, turns[:length], tools)
            dropped = set(WORD.findall(str([turns[:length], tools]))) - set(WORD.findall(shorter))
            if dropped & set(WORD.findall(theirs)):
                continue  # the template keeps this prefix only by putting off a text until later
            if shorter and turns[length - 1]["content"] in shorter and theirs.startswith(shorter):
                assert ours.startswith(prompt(renderer, turns[:length], tools)), seed


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_and_late_system_turns_keep_the_prefix_as_well_as_plain_turns_do(load, name):
    """This covers the chats for which the template's own prompt is no measure."""
    template, renderer = load(name)
    plain = [turn(role, "a") for role in ["system", "user", "assistant", "user"]]
    options = {"add_generation_prompt": False}
    tools = [tool(SCHEMAS[0], description="Find.")]
    shorter, longer = (template.render(plain[:n], tools=tools, **options) for n in (2, 4))
    turns = [turn("system", "Rule."), turn("user", "Go.")]
    prompts = []
    for step in range(3):
        turns += [turn("assistant", f"w{step}w", "x"), turn("tool", "y"), turn("system", "Hurry.")]
        prompts.append(prompt(renderer, turns, tools, **options))
        assert re.search(rf"w{step}w.*y.*Hurry\.", prompts[-1], re.DOTALL)
    if longer.startswith(shorter):
        assert all(after.startswith(before) for before, after in pairwise(prompts))


@pytest.mark.parametrize("name", ["gemma3", "ministral3", "phi3_5", "llama3_1", "hermes3"])
def test_an_agent_with_a_system_turn_after_each_result_keeps_its_prefix(load, name):
    renderer, tools = load(name)[1], [tool(SCHEMAS[1], description="Find.")]
    turns = [turn("system", "Rule."), turn("user", "Go.")]
    for step in range(3):
        shorter = prompt(renderer, turns, tools)
        turns += [turn("assistant", f"w{step}w", "x"), turn("tool", "y"), turn("system", "Hurry.")]
        longer = prompt(renderer, turns, tools)
        assert longer.startswith(shorter)
        assert re.search(rf"w{step}w.*y.*Hurry\.", longer[len(shorter) :], re.DOTALL)


def test_text_that_a_template_drops_beside_a_call_stands_where_the_model_wrote_it(load):
    turns = [turn("user", "Go."), turn("assistant", "Wait.", "x"), turn("tool", "y")]
    text = prompt(load("mistral_nemo")[1], turns, [tool(SCHEMAS[0])])
    assert '[INST]Go.[/INST]Wait.[TOOL_CALLS][{"name": "f", ' in text


def test_an_argument_that_quotes_the_end_of_a_thought_is_kept(load):
    turns = [turn("user", "Go."), turn("assistant", "Wait.", "a</think>b"), turn("tool", "y")]
    assert re.search(
        r"Wait\..*a</think>b", prompt(load("deepseek_r1_distill")[1], turns), re.DOTALL
    )


def test_a_loss_that_no_probe_has_shown_is_mended_even_if_the_text_occurs_elsewhere(load):
    source = "{% for m in messages if m.role != 'system' or messages | length < 6 %}"
    renderer = load(source + "{{ m.content }};{% endfor %}")[1]
    turns = [turn("system", "a"), *[turn("user", "a"), turn("assistant", "b")] * 3]
    assert prompt(renderer, turns) == "a\n\na;b;a;b;a;b;"


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_long_chat_is_mended_as_if_all_of_it_had_been_tagged(load, name, monkeypatch):
    renderer = load(name)[1]
    chats = [random_chat(random.Random(f"{name} {seed}"), (17, 24)) for seed in range(4)]
    quick = [prompt(renderer, *chat) for chat in chats]
    monkeypatch.setattr(chat_renderer, "_LONG_CHAT", 10**6)
    assert quick == [prompt(renderer, *chat) for chat in chats]


@pytest.mark.parametrize("kept", ["loop.revindex < 20", "loop.index != 15"])
def test_a_loss_that_only_a_long_chat_shows_is_mended(load, kept):
    source = "{% for m in messages %}{{ m.content if KEPT }};{% endfor %}".replace("KEPT", kept)
    turns = [turn("user", "a"), turn("assistant", "b")] * 15
    assert prompt(load(source)[1], turns).count(": ") == len(turns)


def test_a_long_chat_is_rendered_once(load, monkeypatch):
    template, renderer = load("{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}")
    lengths, render = [], template.render
    monkeypatch.setattr(
        template, "render", lambda turns, **k: lengths.append(len(turns)) or render(turns, **k)
    )
    prompt(renderer, [turn("user", "a"), turn("assistant", "b")] * 50)
    assert lengths == [8, 100]


def test_a_template_that_writes_only_one_turn_gets_the_whole_chat_in_it(load):
    turns = [turn("user", "a"), turn("assistant", "b"), turn("user", "c")]
    text = prompt(load("{{ messages[-1].content }}")[1], turns)
    assert text == "user: a\n\nassistant: b\n\nuser: c"


def test_a_loss_that_cannot_be_mended_is_a_400(load):
    renderer = load("{{ messages[0].content if not is_mute }}")[1]
    with pytest.raises(ApiError, match="leaves out a part"):
        prompt(renderer, [turn("user", "a")], variables={"is_mute": True})


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_reply_that_mentions_the_end_of_a_thought_is_kept_whole(load, name):
    template, renderer = load(name)
    for fields in ({}, {"reasoning_content": "Hm."}):
        reply = turn("assistant", said := "Close it with `</think>`, as usual.") | fields
        assert said in prompt(renderer, [turn("user", "How?"), reply, turn("user", "Why?")])
    for thought in ("<think>Hm.</think>", "Hm.\n</think>\n\n"):  # these are left to the template
        turns = [turn("user", "How?"), turn("assistant", thought + "So."), turn("user", "Why?")]
        assert prompt(renderer, turns) == template.render(turns)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_renders_as_transformers_renders_it(load, tiny, name):
    template = load(name)[0]
    theirs = transformers.AutoTokenizer.from_pretrained(tiny).apply_chat_template
    for seed in range(20):
        rng = random.Random(f"{name} {seed}")
        turns, tools = random_chat(rng)
        thought = rng.choice([{}, {"reasoning_content": "Hm.", "thinking": "Hm."}])
        turns = [each | thought if each["role"] == "assistant" else each for each in turns]
        variables = rng.choice([{}, {"enable_thinking": False}, {"eos_token": "!"}])
        options = {
            "add_generation_prompt": rng.random() < 0.8,
            "tools": tools or template._no_tools,
        }
        try:
            expected = theirs(
                turns, chat_template=template.source, tokenize=False, **options, **variables
            )
        except Exception as error:
            if "'append' of 'list'" in str(error):
                continue  # our sandbox lets a template change a list of its own
            with pytest.raises(ApiError, match=re.escape(str(error)[:30])):
                template.render(turns, **options | {"tools": tools}, variables=variables)
        else:
            ours = template.render(turns, **options | {"tools": tools}, variables=variables)
            assert ours == expected, seed


def test_a_template_may_change_only_a_copy_of_a_list_in_its_namespace(load):
    source = "{% set n = namespace(a=messages) %}{{ n.a.pop().content }}{{ n.a.append(1) or '' }}"
    assert (
        load(source + "{{ n.a }}{{ messages[0].content }}")[0].render([turn("user", "a")])
        == "a[1]a"
    )


@pytest.mark.parametrize(
    "expression",
    [
        "messages.append(1)",
        "messages[0].pop('role')",
        "messages[0].update(role='system')",
        "messages[0].__class__.__name__",
        "messages[0].role.__class__.__name__",
        "'{0.__class__.__name__}'.format(messages)",
        "'{a.__class__.__name__}'.format_map({'a': messages})",
        "namespace(a=1).__class__.__name__",
        "namespace(a=messages).a.__class__.__name__",
        "namespace(a=messages).a.pop().clear()",
    ],
)
def test_a_template_stays_in_its_sandbox_however_often_it_runs(load, expression):
    template = load("{{ " + expression + " }}")[0]
    for _ in range(2):
        with pytest.raises(ApiError, match="unsafe"):
            template.render([turn("user", "a")])
