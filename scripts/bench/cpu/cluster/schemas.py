"""Measure how long a yes/no request takes beside clients that keep sending large schemas.

Every schema and every yes/no grammar is new, so no cache helps. Run it on a quiet machine:
.venv/bin/python scripts/bench/cpu/cluster/schemas.py [MODEL]
"""

import argparse
import json
import random
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from multiprocessing import Process
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.serving import Server, metrics, post, serve
from lib.tables import markdown, spread

PROPERTIES, REQUESTS, SETTLING_S = 2000, 9, 2
FIELD = {"type": "string", "pattern": "^[a-z]{1,8}-[0-9]{1,4}$", "description": "One of many."}
SCHEMA = {"type": "object", "properties": {f"NAME{n}": FIELD for n in range(PROPERTIES)}}
BODY = json.dumps({"prompt": "A record:", "max_tokens": 1, "guided_json": SCHEMA})
PATIENCE_S = {"wait for their replies": None, "leave after a second, and send again": 1}


def yes_or_no(server: Server) -> float:
    """Return the milliseconds of one request. Its third choice makes its grammar a new one."""
    choices = ["yes", "no", f"~{uuid.uuid4().hex}"]
    prompt, began = random.choices(range(1000, 20_000), k=16), time.perf_counter()
    post(server, "/v1/completions", prompt=prompt, max_tokens=1, guided_choice=choices)
    return 1e3 * (time.perf_counter() - began)


def send_schema(url: str, patience_s: float | None) -> None:
    """Send one new schema. A refusal would be no load, so it ends the benchmark."""
    body = BODY.replace("NAME", f"{random.getrandbits(32):08x}_")
    with (
        closing(HTTPConnection(urlsplit(url).netloc, timeout=patience_s)) as connection,
        suppress(TimeoutError),
    ):
        connection.request("POST", "/v1/completions", body)
        if (response := connection.getresponse()).status != 200:
            raise RuntimeError(f"a large schema was refused: {response.read().decode()}")


def run_clients(url: str, clients: int, patience_s: float | None) -> None:
    """Keep each client sending, and return when one has failed."""
    failed = threading.Event()

    def client() -> None:
        try:
            while True:
                send_schema(url, patience_s)
        finally:
            failed.set()

    for _ in range(clients):
        threading.Thread(target=client, daemon=True).start()
    failed.wait()


@contextmanager
def large_schemas(server: Server, clients: int, patience_s: float | None) -> Iterator[None]:
    """Run the clients in a process of their own, so that they do not delay this one's timing."""
    process = Process(target=run_clients, args=(server.url, clients, patience_s), daemon=True)
    process.start()
    time.sleep(SETTLING_S)
    yield
    if not process.is_alive():
        sys.exit("a client with large schemas has failed")
    process.kill()
    while metrics(server)["num_requests_waiting"]:
        time.sleep(0.1)
    time.sleep(SETTLING_S)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--clients", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    rows = []
    with serve(args.model) as server:
        yes_or_no(server)  # these two start the processes that build grammars
        send_schema(server.url, None)

        def measure() -> float:
            return median(yes_or_no(server) for _ in range(REQUESTS))

        for habit, patience_s in PATIENCE_S.items():
            alone, beside = [], []
            for _ in range(args.rounds):
                alone.append(measure())
                with large_schemas(server, args.clients, patience_s):
                    beside.append(measure())
            ratios = [slow / fast for slow, fast in zip(beside, alone, strict=True)]
            rows.append([habit, spread(alone, 0), spread(beside, 0), spread(ratios, 2)])
    clients = f"{args.clients} clients with schemas of {len(BODY) // 1000} kB"
    print(markdown([clients, "yes/no alone, ms", "beside them, ms", "ratio"], rows))


if __name__ == "__main__":
    main()
