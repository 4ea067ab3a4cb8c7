"""Measure the memory that a model's weights keep, and the peak of loading them, against their size.

.venv/bin/python scripts/bench/cpu/engine/loading.py [MODEL]
"""

import argparse
import gc
import json
import math
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

import stage.kernels.cpu  # noqa: F401, so that numba is not counted
from stage.devices.cpu import CpuDevice
from stage.layers.weight_loader import release_freed_memory
from stage.models.checkpoint import Checkpoint, find_checkpoint
from stage.settings import StageSettings
from stage.startup.stage import Stage

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.tables import markdown

LIMIT = 1.1  # of resident over stored bytes
SIXTEEN_BITS = {"BF16", "F16"}


def read_headers(checkpoint: Checkpoint) -> list[dict]:
    """Return the safetensors header of each tensor."""
    headers = {}
    for name in checkpoint.weight_files:
        with (checkpoint.folder / name).open("rb") as file:
            headers |= json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return [header for name, header in headers.items() if name != "__metadata__"]


def stored_bytes(header: dict, in_eight_bits: bool = False) -> int:
    """Return a tensor's size. In eight bits, a matrix has a byte a value and four a row."""
    shape, (start, end) = header["shape"], header["data_offsets"]
    if in_eight_bits and len(shape) > 1:
        return math.prod(shape) + 4 * math.prod(shape[:-1])
    return end - start


def variants(headers: list[dict]) -> list[dict[str, str]]:
    """Return the settings that apply to these weights, beginning with the defaults."""
    types = {header["dtype"] for header in headers if len(header["shape"]) > 1}
    found: list[dict[str, str]] = [{}]
    if types <= SIXTEEN_BITS:
        found.append({"dtype": "float32"})
    if types <= {*SIXTEEN_BITS, "F32"}:
        found += [{"quantization": "int8"}, {"quantization": "fp8"}]
    return found


def resident_bytes() -> int:
    gc.collect()
    release_freed_memory()
    return psutil.Process().memory_info().rss


def measure(checkpoint: Checkpoint, variant: dict[str, str]) -> tuple[int, int]:
    """Return the bytes that a loaded model keeps, and the peak of loading it.

    The first comes from a second load, which pages in no library and compiles no kernel.
    """
    settings = StageSettings(kv_tokens=16, max_num_seqs=1, **variant)
    at_start = resident_bytes()
    Stage(checkpoint, settings, CpuDevice(2**40))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - at_start
    before = resident_bytes()
    _loaded = Stage(checkpoint, settings, CpuDevice(2**40))
    return resident_bytes() - before, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM, help="quantised or not")
    checkpoint = find_checkpoint(parser.parse_args().model, None, weights=True)
    headers, rows = read_headers(checkpoint), []
    for variant in variants(headers):
        # A process has only one peak, so each variant gets its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            resident, peak = pool.submit(measure, checkpoint, variant).result()
        stored = sum(stored_bytes(header, "quantization" in variant) for header in headers)
        flags = " ".join(f"`--{name} {value}`" for name, value in variant.items()) or "none"
        sizes = (f"{size / 1e6:,.1f} ({size / stored:.2f})" for size in (resident, peak))
        verdict = "met" if resident <= LIMIT * stored else "missed"
        rows.append([flags, f"{stored / 1e6:,.1f}", *sizes, verdict])
    print(f"The largest stored tensor has {max(map(stored_bytes, headers)) / 1e6:,.1f} MB.\n")
    columns = ["stored, MB", "resident, MB (ratio)", "peak, MB (ratio)"]
    print(markdown(["flags", *columns, f"resident ratio at most {LIMIT}"], rows))


if __name__ == "__main__":
    main()
