"""Stage a shortage of each kind on real workers, and print what `pdloop explain` calls short.

The slow link is the loopback of a new network namespace, which needs `unshare`, `ip` and `tc`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.clients import Shape, sending
from lib.serving import serve

ONE_LAYER = {"num_hidden_layers": 1, "hidden_size": 64, "head_dim": 16, "intermediate_size": 64}
FAST = ["--load-format", "dummy", "--hf-overrides", json.dumps(ONE_LAYER | {"vocab_size": 49152})]
CASES = {
    "nothing": (Shape(1, 30, 30), []),
    "prefill": (Shape(8, 600, 4), []),
    "decode": (Shape(48, 4, 300), []),
    "decode, by its slots": (Shape(12, 4, 60), ["--max-num-seqs", 4]),
    "memory": (Shape(12, 30, 200), ["--kv-tokens", 512]),
    "router": (Shape(64, 60000, 1), FAST),  # it parses each body, only to refuse it
    "link": (Shape(4, 100, 4), []),
}
SLOW_LOOPBACK = "ip link set lo up mtu 1500; "
SLOW_LOOPBACK += "tc qdisc add dev lo root tbf rate 20mbit burst 32k limit 1m"


def stage(name: str, seconds: int) -> None:
    shape, options = CASES[name]
    with serve(SMOLLM, "--log-level", "warning", *options) as server, sending(server.url, shape):
        time.sleep(seconds + 5)
        command = [sys.executable, "-m", "pdloop", "explain", server.url, f"--seconds={seconds}"]
        found = json.loads(subprocess.check_output([*command, "--json"]))
    waiting = {cause: round(count, 1) for cause, count in found["waiting_for"].items()}
    print(f"{name}: {found['short']}; {found['verdict']} {waiting}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seconds", type=int, default=10)
    args = parser.parse_args()
    for name in args.cases:
        if name == "link" and "UCX_TLS" not in os.environ:
            again = [sys.executable, __file__, name, f"--seconds={args.seconds}"]
            shell = ["unshare", "-rn", "sh", "-ec", f'{SLOW_LOOPBACK}; exec "$@"', "sh", *again]
            subprocess.run(shell, env=os.environ | {"UCX_TLS": "tcp", "HF_HUB_OFFLINE": "1"})
        else:
            stage(name, args.seconds)


if __name__ == "__main__":
    main()
