"""Running any server in a child process, and waiting until it is healthy."""

import http.client
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

HOST = "127.0.0.1"


class LaunchError(Exception):
    """The server never became healthy."""


@dataclass(frozen=True)
class Launched:
    url: str
    pid: int
    ready_s: float  # from the launch to the first 200 of /health


@contextmanager
def launch(
    command: Sequence[object],
    log: Path,
    environment: Mapping[str, str] | None = None,
    timeout_s: float = 900,
) -> Iterator[Launched]:
    """Run the command with `--host` and a free `--port`, and end its process group after."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with log.open("w") as output:
        began = time.perf_counter()
        try:
            process = subprocess.Popen(
                [*map(str, command), "--host", HOST, "--port", str(port)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **(environment or {})},
                start_new_session=True,
            )
        except OSError as error:
            raise LaunchError(f"cannot run {command[0]}: {error.strerror}") from None
    try:
        while not _is_healthy(port):
            if process.poll() is not None:
                lines = log.read_text(errors="replace").splitlines()
                last = next((line for line in reversed(lines) if re.search(r"\w", line)), "")
                last = " ".join(last.split())
                raise LaunchError(f"ended with status {process.returncode}: {last} (see {log})")
            if time.perf_counter() - began > timeout_s:
                raise LaunchError(f"not healthy after {timeout_s:g} s (see {log})")
            time.sleep(0.05)
        yield Launched(f"http://{HOST}:{port}", process.pid, time.perf_counter() - began)
    finally:
        _end_group(process)


def _is_healthy(port: int) -> bool:
    with closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """The server gets time to stop its own workers. Any that remain would slow the next one."""
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
