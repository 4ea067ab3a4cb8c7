"""What huge inputs cost the router, under a cap on its memory and beside a running stream.

Each input is sent at a large usual size, at ten times that, and past its limit.
"""

import json
import random
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import psutil

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.serving import Server, serve, tokens
from lib.tables import markdown

CAP_BYTES = 2**30  # more than the router has when it is idle
CHAT = "/v1/messages/count_tokens"  # it does all that a chat does in the router, and runs no model


def request(path: str, body: object, header: str = "") -> bytes:
    data = json.dumps(body, separators=(",", ":")).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nX-Long: {header}\r\nContent-Length: {len(data)}"
    return head.encode() + b"\r\n\r\n" + data


def turn(**fields: object) -> dict:
    return {"role": "user", "content": "Hi"} | fields


def tools(count: int) -> bytes:
    listed = [{"name": f"t{n}", "input_schema": {"type": "object"}} for n in range(count)]
    return request(CHAT, {"messages": [turn()], "tools": listed})


def nested(count: int) -> bytes:
    return request("/tokenize", {"messages": [turn(unknown=[[[]]] * (count // 2))]})


def numbers(count: int) -> bytes:
    return request("/tokenize", {"messages": [turn(unknown=[0] * count)]})


def keys(count: int) -> bytes:
    unknown = {f"{n:x}": 0 for n in range(count)}
    return request("/tokenize", {"messages": [turn(**unknown)]})


# name: (the request of a size, a usual size, a size past the limit)
INPUTS: dict[str, tuple[Callable[[int], bytes], int, int]] = {
    "bytes of a header": (lambda n: request(CHAT, {"messages": [turn()]}, "a" * n), 6000, 2**26),
    "bytes of a body": (lambda n: request("/tokenize", {"prompt": "", "a": "a" * n}), 2**20, 2**26),
    "words of a prompt": (lambda n: request("/tokenize", {"prompt": "a " * n}), 20_000, 8_000_000),
    "token ids": (lambda n: request("/detokenize", {"tokens": [300] * n}), 20_000, 4_000_000),
    "messages": (lambda n: request(CHAT, {"messages": [turn()] * n}), 1000, 100_000),
    "tools": (tools, 400, 50_000),
    "lists in a message": (nested, 50_000, 6_000_000),
    "numbers in a message": (numbers, 50_000, 8_000_000),
    "keys of a message": (keys, 25_000, 1_500_000),
}


def peak_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


def measure(server: Server, data: bytes, stream: list[float]) -> str:
    """Return the status, the time, the memory at the peak, and the stream's longest gap."""
    url = urlsplit(server.url)
    Path(f"/proc/{server.router_pid}/clear_refs").write_text("5")  # which resets the peak
    before, first, began = peak_bytes(server.router_pid), len(stream) - 1, time.perf_counter()
    with socket.create_connection((url.hostname, url.port)) as client:
        client.sendall(data)
        status = client.recv(12)[-3:].decode()
    seconds, grown = time.perf_counter() - began, peak_bytes(server.router_pid) - before
    time.sleep(0.2)
    gap = max(later - earlier for earlier, later in pairwise(stream[first:]))
    return f"{status}, {1e3 * seconds:.0f} ms, {grown / 1e6:.0f} MB, {1e3 * gap:.0f} ms"


def main() -> None:
    # Built ahead, since that would hold up this process's own reading of the stream.
    inputs = {
        name: [(size, build(size)) for size in (usual, 10 * usual, huge)]
        for name, (build, usual, huge) in INPUTS.items()
    }
    with serve(SMOLLM, "--both", 1, "--kv-tokens", 8192) as server:
        router, stream, is_done = psutil.Process(server.router_pid), [], False
        router.rlimit(resource.RLIMIT_DATA, (router.memory_info().data + CAP_BYTES, -1))

        def follow() -> None:
            for moment in tokens(server, random.sample(range(100, 20000), 16), 8000):
                stream.append(moment)
                if is_done:
                    return

        (thread := threading.Thread(target=follow)).start()
        time.sleep(2)
        rows = [
            [f"{name}: {sizes[0][0]:,} and {sizes[2][0]:,}"]
            + [measure(server, data, stream) for _, data in sizes]
            for name, sizes in inputs.items()
        ]
        is_done = True
        thread.join()
    print("Each cell has the status, the time, the added memory and the stream's longest gap.")
    print(markdown(["input", "usual", "ten times", "past the limit"], rows))


if __name__ == "__main__":
    main()
