"""The server keeps to its own OpenAPI document."""

import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from tests.support import ROOT
from tests.support.serving.agents import TOOLS
from tests.support.serving.cluster import KEY
from tests.support.serving.http import CHAT, COMPLETIONS, HELLO

pytestmark = pytest.mark.slow

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"
CHECKS += ",response_schema_conformance"


def test_the_document_has_every_route_of_the_reference_but_for_itself_and_the_page(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    listed = re.findall(r"`(GET|POST|DELETE) (/\S*)`", (ROOT / "docs/reference.md").read_text())
    described = {(method.upper(), path) for path in paths for method in paths[path]}
    assert described == set(listed) - {("GET", "/"), ("GET", "/openapi.json")}


def test_schemathesis_finds_no_500_and_no_reply_outside_the_schema(guarded, tmp_path, pytestconfig):
    """Scaling could start 3,072 workers, a pause would hold all else, and a path is a hub id."""
    examples = round(pytestconfig.getoption("--stress-seconds") or 10)
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{guarded.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {KEY}", "--checks", CHECKS]
    command += ["--seed", str(pytestconfig.getoption("--stress-seed")), "--phases", "fuzzing"]
    command += ["--max-examples", str(examples), "--exclude-path-regex", "scale|/pause|from_disk"]
    command += ["--suppress-health-check", "all", "--generation-database", "none"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout[-5000:]


def test_bodies_and_replies_with_thoughts_calls_and_logprobs_fit_the_schema(scripted):
    document, function = scripted.http.get("/openapi.json").json(), TOOLS[0]["function"]
    shared = scripted.says["thought"] | {"max_tokens": 99, "temperature": 0, "seed": None}
    shared |= {"stop": "END", "return_token_ids": True}
    tool = {"name": "weather", "input_schema": function["parameters"]}
    for path, body in {
        COMPLETIONS: {"prompt": ["ab"], "echo": True, "logprobs": 1},
        CHAT: {"messages": HELLO, "tools": TOOLS, "tool_choice": "auto", "logprobs": True},
        "/v1/responses": {"input": "a", "tools": [function | {"type": "function"}]},
        "/v1/messages": {"messages": HELLO, "tools": [tool]},
    }.items():
        operation = document["paths"][path]["post"]
        reply = scripted.http.post(path, json=shared | body).json()
        for value, place in (
            (shared | body, operation["requestBody"]),
            (reply, operation["responses"]["200"]),
        ):
            jsonschema.validate(value, document | place["content"]["application/json"]["schema"])
