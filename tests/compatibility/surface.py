"""Everything that pdloop offers in public, as one line of text for each name.

At a release, save the lines as `public-names-COMMIT.txt` beside this file.
"""

import inspect
import json
from dataclasses import fields

import typer
from prometheus_client.parser import text_string_to_metric_families

import pdloop
from pd import config
from pdloop.api import results
from pdloop.api.cluster import ChatOptions
from pdloop.cli.app import app
from router.protocols.chat.body import ChatBody
from router.protocols.completions.body import CompletionBody
from router.protocols.messages.body import CountTokensBody, MessagesBody
from router.protocols.responses.body import ResponsesBody
from router.protocols.tokenizing import DetokenizeBody, TokenizeBody
from tests.support import ROOT
from tests.support.serving.agents import CLOCK
from tests.support.serving.http import CHAT, COMPLETIONS, HELLO, ids, named_events, streamed

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
EVERYTHING = {"max_tokens": 2, "ignore_eos": True, "return_token_ids": True}
POSTS = {
    COMPLETIONS: (CompletionBody, EVERYTHING | {"prompt": "a", "logprobs": 0}),
    CHAT: (ChatBody, EVERYTHING | {"messages": HELLO, "logprobs": True, "top_logprobs": 1}),
    RESPONSES: (ResponsesBody, {"input": "a", "max_output_tokens": 2}),
    MESSAGES: (MessagesBody, {"messages": HELLO, "max_tokens": 2}),
    f"{MESSAGES}/count_tokens": (CountTokensBody, {"messages": HELLO}),
    "/tokenize": (TokenizeBody, {"prompt": "a", "return_token_strs": True}),
    "/detokenize": (DetokenizeBody, {"tokens": [5]}),
}
GENERATING = COMPLETIONS, CHAT, RESPONSES, MESSAGES
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
CALLS = {
    CHAT: ONE_CALL | {"messages": HELLO, "tools": [{"type": "function", "function": CLOCK}]},
    RESPONSES: ONE_CALL | {"input": "a", "tools": [CLOCK | {"type": "function"}]},
    MESSAGES: {
        "messages": HELLO,
        "max_tokens": 99,
        "temperature": 0,
        "tools": [{"name": "clock", "input_schema": CLOCK["parameters"]}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    },
}
SCRIPTS = "scripts/launch.sh", "scripts/test.sh", "scripts/check_gpu.sh"
GETS = ["/", "/health", "/health/live", "/metrics", "/debug/trace", "/openapi.json"]
JSON_GETS = ["/v1/models", "/v1/models/tiny", "/tokenizer_info", "/cluster", "/version"]


def public_names(server):
    return {*commands(), *settings(), *python_api(), *routes(server), *metrics(server)}


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        for param in command.params:
            spellings = [each for each in (*param.opts, *param.secondary_opts) if each[0] == "-"]
            for spelling in [*(spellings or ["ARGUMENT"]), *filter(None, [param.envvar])]:
                yield f"pdloop {name} {spelling}"
    yield from (f"script {name}" for name in SCRIPTS if is_run(ROOT / name))


def is_run(path):
    return path.stat().st_mode & 0o100


def settings():
    for name, (_, setting) in config.SETTINGS.items():
        yield f"setting {name} = {json.dumps(setting.default)}"


def python_api():
    for export in pdloop.__all__:
        yield f"python pdloop.{getattr(pdloop, export).__name__}"
    for field in fields(pdloop.SamplingParams):
        yield f"python SamplingParams.{field.name} = {field.default}"
    for method in ("__init__", "__enter__", "close", "generate", "chat", "stream"):
        parameters = inspect.signature(getattr(pdloop.Cluster, method)).parameters.values()
        for position, each in enumerate(parameters):
            is_positional = each.kind is each.POSITIONAL_OR_KEYWORD
            yield f"python Cluster.{method} {each.name}" + f" at {position}" * is_positional
    yield from (f"python Cluster.chat {name}" for name in ChatOptions.__annotations__)
    for kind in results.RequestOutput, results.CompletionOutput, results.Logprob, results.ToolCall:
        names = [*kind.__annotations__, *(name for name in dir(kind) if name[0] != "_")]
        yield from (f"python {kind.__name__}.{name}" for name in names)


def routes(server):
    yield from (f"GET {path} gives {server.http.get(path).status_code}" for path in GETS)
    for path in JSON_GETS:
        yield from leaves(f"GET {path} gives ", server.http.get(path).json())
    letters = {"logit_bias": {ids(server, "a")[0]: 100}}  # so that every reply has some text
    for path, (schema, body) in POSTS.items():
        for name, field in schema.model_fields.items():
            default = "required" if field.is_required() else field.default
            for inner, value in default if name == "stream_options" else [("", default)]:
                yield f"POST {path} takes {f'{name}.{inner}'.rstrip('.')} = {value}"
        yield from replies(server, path, body | letters if path in GENERATING else body)
    for path, body in CALLS.items():
        yield from replies(server, path, body)
    yield from leaves("an error gives ", server.http.post(COMPLETIONS, json={}).json())
    yield from leaves("an error of Messages gives ", server.http.post(MESSAGES, json={}).json())
    yield from replies(server, "/reset_prefix_cache", None)
    yield from leaves("POST /cluster/scale gives ", server.scale(decode=1), ".workers")


def replies(server, path, body):
    whole = server.http.post(path, json=body).raise_for_status().json()
    yield from leaves(f"POST {path} gives ", whole)
    if path in (RESPONSES, MESSAGES):
        for event in named_events(server, path, body):
            yield from leaves(f"POST {path} streams {event['type']} ", event)
    elif path in GENERATING:
        usage = {"stream_options": {"include_usage": True}}
        yield from leaves(f"POST {path} streams ", streamed(server, path, body | usage))


def leaves(prefix, value, path=""):
    """Yield the path and the JSON type of each value. Keys that are tokens are left out."""
    if isinstance(value, list):
        for item in value:
            yield from leaves(prefix, item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith("logprobs.top_logprobs[]"):
        for key, item in value.items():
            yield from leaves(prefix, item, f"{path}.{key}")
    elif value is None or path.startswith(".settings"):  # whose values depend on the machine
        yield f"{prefix}{path}"
    else:
        yield from (f"{prefix}{path}", f"{prefix}{path} as {type(value).__name__}")


def metrics(server):
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            yield from (f"metric {sample.name} ({family.type}) by {each}" for each in sample.labels)
