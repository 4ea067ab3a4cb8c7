"""`pdloop chat` against a real cluster."""

import os
import pty
import select
import signal
import socket
import subprocess

import pytest

from pdloop.cli.chat import strip_controls
from tests.support.serving.cluster import KEY, SERVE, until
from tests.support.serving.http import chat

pytestmark = pytest.mark.slow

CHAT = [SERVE[0], "chat"]


def talk(url, lines, *options):
    return subprocess.run([*CHAT, url, *options], input=lines.encode(), capture_output=True)


def test_each_turn_sees_the_conversation_until_it_is_cleared(server):
    def reply(*contents):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
        return chat(server, messages=messages).json()["choices"][0]["message"]["content"]

    options = "--system", "Be brief.", "--temperature", "0", "--max-tokens", "6"
    ended = talk(f"{server.url}/v1", "one\n\ntwo\n/clear\ntwo\n/exit\nthree\n", *options)
    first = reply("Be brief.", "one")
    expected = [first, reply("Be brief.", "one", first, "two"), reply("Be brief.", "two")]
    assert ended.stdout.decode() == "".join(f"{strip_controls(text)}\n" for text in expected)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_reasoning_is_dimmed_and_kept_out_of_the_reply(scripted):
    """A chat takes no seed, and one turn in some hundreds ends before it has thought anything."""
    options = (
        "--api-key",
        KEY,
        "--reasoning-effort",
        "low",
        "--max-tokens",
        "20",
        "--temperature",
        "1",
    )
    command, colours = (
        [*CHAT, scripted.url, *options],
        os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"},
    )
    ended = subprocess.run(command, input=b"hi\n" * 5, capture_output=True, env=colours)
    assert ended.returncode == 0
    assert b"\x1b[2m" in ended.stderr and b"\x1b" not in ended.stdout


def test_a_reply_cannot_send_the_terminal_commands():
    assert strip_controls("a\x1b[2J\x9b\r\x07\tb\n") == "a[2J\tb\n"


@pytest.mark.parametrize(
    ("options", "words"),
    [([], "API key is missing"), (["--api-key", KEY], "context length")],
)
def test_an_error_in_a_pipe_is_one_line(guarded, options, words):
    ended = talk(guarded.url, "hi" * 200 + "\n", *options)
    assert (ended.returncode, len(ended.stderr.splitlines())) == (1, 1)
    assert words in ended.stderr.decode()


def test_a_server_that_is_not_there_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert f"no answer from {url}" in talk(url, "").stderr.decode()


def test_on_a_terminal_ctrl_c_stops_a_reply_and_the_conversation_goes_on(server):
    ours, theirs = pty.openpty()
    command, screen = [*CHAT, server.url, "--temperature", "0"], bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return text in screen

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            until(lambda: shows(b"> "))
            os.write(ours, b"hello\n")
            until(lambda: shows(b"hello") and len(screen.partition(b"hello")[2]) > 40)
            process.send_signal(signal.SIGINT)
            until(lambda: shows(b", stopped"))
            until(lambda: server.sample("num_requests_running") == 0)
            os.write(ours, b"/exit\n")
            assert process.wait(20) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
