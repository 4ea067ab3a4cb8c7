"""Measure the most memory that loading a model takes, against its weights and its largest tensor.

.venv/bin/python scripts/bench/cpu/loading.py [MODEL]
"""

import argparse
import math
import resource
import sys
from pathlib import Path

import psutil
from safetensors import safe_open

import stage.kernels.cpu  # noqa: F401, so that numba is not counted
from stage.devices.cpu import CpuDevice
from stage.models.checkpoint import find_checkpoint
from stage.settings import StageSettings
from stage.startup import Stage

sys.path.append(str(Path(__file__).parents[1]))
from lib import SMOLLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM, help="one with 16-bit weights")
    checkpoint = find_checkpoint(parser.parse_args().model, None, weights=True)
    files = [safe_open(checkpoint.folder / name, "pt") for name in checkpoint.weight_files]
    sizes = [
        2 * math.prod(f.get_slice(name).get_shape()) for f in files for name in f.offset_keys()
    ]
    before = psutil.Process().memory_info().rss
    Stage(checkpoint, StageSettings(dtype="bfloat16", kv_tokens=16), CpuDevice(2**40))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    print(
        f"weights {sum(sizes) / 1e6:,.0f} MB, the largest tensor {max(sizes) / 1e6:,.0f} MB, "
        f"and the peak of loading {peak / 1e6:,.0f} MB: {peak / sum(sizes):.2f} times the weights"
    )


if __name__ == "__main__":
    main()
