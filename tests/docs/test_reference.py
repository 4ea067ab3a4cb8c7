"""docs/reference.md lists every option, key, field, route and metric, with its true default."""

import json
import re
from dataclasses import fields

import pytest
import typer

import pdloop
from pd import config
from pdloop.cli.app import app
from router.protocols.bodies.generation_body import ConversationBody
from router.protocols.bodies.schemas import UNSUPPORTED
from router.protocols.chat.body import ChatBody
from router.protocols.completions.body import CompletionBody
from router.protocols.messages.body import MessagesBody
from router.protocols.native import NativeCompletionBody
from router.protocols.responses.body import ResponsesBody
from router.protocols.tokenizing import TokenizeBody
from tests.support import ROOT

PAGE = (ROOT / "docs/reference.md").read_text()
COMMANDS = typer.main.get_command(app).commands


def section(title):
    return re.search(rf"^#+ {re.escape(title)}\n(.*?)(?=^#|\Z)", PAGE, re.M | re.S)[1]


def table(title):
    """Each name in the first column, with the second. Names and values may come in lists."""
    found = {}
    for first, second in re.findall(r"^\| (`.*?) \|(.*?)\|", section(title), re.M):
        names, values = re.findall(r"`([^`]+)`", first), second.strip().split(", ")
        values = values if len(values) == len(names) else [second.strip()] * len(names)
        assert not found.keys() & names
        found |= dict(zip(names, values, strict=True))
    return found


def assert_defaults(told, actual):
    """A default of None is explained in words, and any other is written as code."""
    assert told.keys() == actual.keys()
    for name, value in actual.items():
        if value is None:
            assert not told[name].startswith("`"), name
        else:
            spelled = value if isinstance(value, str) else json.dumps(value)
            assert told[name] == f"`{spelled.removesuffix('.0')}`", name


def options(command):
    return {param.opts[0] for param in COMMANDS[command].params if param.opts[0].startswith("--")}


def defaults(kind):
    plain = {name: None if f.is_required() else f.default for name, f in kind.model_fields.items()}
    if nested := plain.pop("stream_options", None):
        plain |= {f"stream_options.{name}": value for name, value in nested}
    return plain


def test_every_setting_is_listed_with_its_default():
    actual = {name: setting.default for name, (_, setting) in config.SETTINGS.items()}
    assert table("Settings with a flag").keys() == config.FLAGS
    assert_defaults(table("Settings with a flag") | table("Other settings"), actual)


def test_serve_has_a_flag_for_each_of_those_settings():
    flags = {f"--{name.replace('_', '-')}" for name in config.FLAGS - {"model"}}
    assert options("serve") == options("precompile") == flags | {"--config", "--set"}
    assert options("run-batch") == options("serve")


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"serve", "precompile", "run-batch"}))
def test_every_option_of_the_other_commands_is_listed(command):
    assert table(f"pdloop {command}").keys() == options(command)


@pytest.mark.parametrize(
    ("kind", "titles"),
    [
        (CompletionBody, ["Fields of every API", "Fields of a completion"]),
        (ChatBody, ["Fields of every API", "Fields of a chat"]),
        (TokenizeBody, ["Fields of /tokenize"]),
    ],
)
def test_every_field_is_listed_with_its_default(kind, titles):
    assert_defaults({k: v for title in titles for k, v in table(title).items()}, defaults(kind))


@pytest.mark.parametrize(
    ("kind", "title"),
    [(ResponsesBody, "Fields of a response"), (MessagesBody, "Fields of a message")],
)
def test_every_field_that_another_api_adds_is_listed(kind, title):
    own = {name for name in kind.model_fields if name not in ConversationBody.model_fields}
    names = {kind.model_fields[name].alias or name for name in own}
    assert (
        names
        <= table(title).keys()
        <= names | {"max_tokens", "max_output_tokens", "stop_sequences"}
    )
    assert all(f"`{name}`" in section("Refused fields") for name in kind.unsupported)


def test_every_refused_field_is_listed():
    assert table("Refused fields").keys() == UNSUPPORTED.keys()


def test_sampling_params_are_fields_of_a_completion_and_are_listed():
    names = {field.name for field in fields(pdloop.SamplingParams)}
    assert names <= NativeCompletionBody.model_fields.keys()
    assert set(re.findall(r"`([a-z_]+)`", section("SamplingParams"))) == names


def test_every_metric_is_listed_with_its_type(server):
    kinds = dict(re.findall(r"# TYPE pdloop_(\S+) (\S+)", server.http.get("/metrics").text))
    assert table("Metrics") == {n: kind for n, kind in kinds.items() if not n.endswith("_created")}


def test_every_listed_route_exists(server):
    stored = server.openai.responses.create(model="tiny", input="Hi", max_output_tokens=1)
    for route in table("Routes"):
        method, path = route.format(model="tiny", id=stored.id).split()
        needs_body = method == "POST" and path not in ("/reset_prefix_cache", "/pause", "/resume")
        assert server.http.request(method, path).status_code == (400 if needs_body else 200)
