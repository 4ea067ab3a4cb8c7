"""The time to `ready` with no compiled kernels and with them. Arguments go to `pdloop serve`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
from lib.launching import launch
from lib.tables import markdown, spread

ROUNDS = 3
IMPORTS = {
    "the supervisor's imports alone": "import pd.cluster, pdloop.cli.app",
    "torch's import alone": "import torch",
    "a worker's imports alone": "import pd.worker.worker, stage.devices.cpu",
}


def start_s(cache: str) -> float:
    command = [sys.executable, "-m", "pdloop", "serve", *sys.argv[1:]]
    with launch(command, Path(cache, "log"), {"NUMBA_CACHE_DIR": cache}) as server:
        return server.ready_s


def run_s(code: str) -> float:
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", f"import gc, os; gc.disable(); {code}; os._exit(0)"], check=True
    )
    return time.perf_counter() - began


def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    times: dict[str, list[float]] = {name: [] for name in ("first start", "later start", *IMPORTS)}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            times["first start"].append(start_s(cache))
            times["later start"].append(start_s(cache))
        for name, code in IMPORTS.items():
            times[name].append(run_s(code))
    print(markdown(["", "seconds"], [[name, spread(each, 1)] for name, each in times.items()]))


if __name__ == "__main__":
    main()
