"""Streams behind a real nginx, with nothing set but `proxy_pass`."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import httpx
import pytest

from tests.support.serving.cluster import GREEDY, stopped, until
from tests.support.serving.http import COMPLETIONS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not on the path"),
]

KINDS = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"


def is_up(client):
    try:
        return client.get("/health").is_success
    except httpx.ConnectError:
        return False


@contextmanager
def nginx(server, folder, more=""):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folders = "".join(f"{kind}_temp_path {folder};" for kind in KINDS)
    site = f"listen 127.0.0.1:{port}; location / {{ proxy_pass {server.url}; {more} }}"
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}}\n"
        f"http {{ access_log off; {folders} server {{ {site} }} }}"
    )
    command = ["nginx", "-e", "stderr", "-c", folder / "nginx.conf"]
    options = {"headers": server.http.headers, "timeout": 60, "trust_env": False}
    with (
        subprocess.Popen(command) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as client,
    ):
        try:
            until(lambda: is_up(client))
            yield client
        finally:
            process.terminate()


def stream(client, max_tokens):
    body = GREEDY | {"prompt": [1], "max_tokens": max_tokens, "stream": True, "logprobs": None}
    return client.stream("POST", COMPLETIONS, json=body)


def test_every_token_arrives_as_it_is_made_and_a_client_that_leaves_aborts(server, tmp_path):
    aborts = server.count("request_success", finished_reason="abort")
    made = server.count("generation_tokens")
    with nginx(server, tmp_path) as client, stream(client, 8000) as response:
        lines, read = filter(None, response.iter_lines()), 1
        next(lines)
        with stopped(server, "decode"):
            while unread := int(server.count("generation_tokens") - made) - read:
                for _ in range(unread):
                    assert next(lines).startswith("data: {")  # no buffer holds the last ones back
                read += unread
            response.close()
            until(lambda: server.count("request_success", finished_reason="abort") == aborts + 1)


def test_a_stream_outlasts_the_proxys_timeout_while_it_waits(guarded, tmp_path, pytestconfig):
    """With --stress-seconds 90, it waits so long against nginx's own timeout of 60 s."""
    seconds = pytestconfig.getoption("--stress-seconds")
    with nginx(guarded, tmp_path, "" if seconds else "proxy_read_timeout 2s;") as client:
        request = stream(client, 3)
        with stopped(guarded, "decode"):
            lines = filter(None, request.__enter__().iter_lines())
            end = time.monotonic() + (seconds or 3)
            while time.monotonic() < end:
                assert next(lines) == ": keep-alive"
        *tokens, last = (line for line in lines if line != ": keep-alive")
    assert ([line[:7] for line in tokens], last) == (["data: {"] * 3, "data: [DONE]")


def test_with_no_key_the_proxys_clients_may_not_reset_the_caches(server, tmp_path):
    with nginx(server, tmp_path) as client:
        assert client.post("/reset_prefix_cache").status_code == 403
