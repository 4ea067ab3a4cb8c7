"""Every launch of the real models, and every candidate, compiled for GPUs that are not there."""

import json
import os
import re
import subprocess
import sys

import pytest
import triton

from tests.support import ROOT
from tests.support.devices import lowest_triton

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# For one program. sm_80 itself has more, but sm_86 runs its code with the least.
SHARED_BYTES = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
TENSOR_COLUMNS = 512
OTHER_FAMILIES = "gpt_oss deepseek_v32 dory ministral3 qwen3_5_moe_text nemotron_h gemma3 qwen3_vl"
OTHER_MODELS = " ".join(f"{name}:bfloat16" for name in OTHER_FAMILIES.split())
EVERYWHERE = "latent", "recurrent", "adapters"


# sm_80 and sm_89 share their tensor cores' instructions, so each kind meets both 16-bit types.
@pytest.mark.parametrize(
    ("version", "capability", "parts"),
    [
        ("pinned", 90, f"launches:bfloat16 {OTHER_MODELS} plain:bfloat16 all-low-bits:bfloat16"),
        ("lowest", 90, "launches:float16 launches:float32 plain:bfloat16 all-low-bits:float16"),
        ("pinned", 80, "launches:float16 plain:bfloat16 all-low-bits:bfloat16"),
        ("pinned", 89, "launches:bfloat16 low-bits:float16"),
        ("pinned", 100, "launches:bfloat16 low-bits:bfloat16"),
    ],
    ids=lambda value: "" if ":" in str(value) else None,
)
def test_triton_kernels_compile_fit_their_card_and_compile_only_in_the_warm_up(
    version, capability, parts
):
    command = [sys.executable, "-m", "tests.support.devices.dry_run", str(capability)]
    command += [*parts.split(), *(f"{each}:{parts.rpartition(':')[2]}" for each in EVERYWHERE)]
    environment, expected_version = os.environ | {"TRITON_INTERPRET": "0"}, triton.__version__
    if version == "lowest":
        environment["PYTHONPATH"], expected_version = (
            str(lowest_triton.folder()),
            lowest_triton.VERSION,
        )
    report = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))

    assert report["triton"].startswith(expected_version)
    declared = declared_kernels() - ({"_round_inputs"} if capability < 89 else set())
    assert {kernel["name"] for kernel in report["kernels"]} == declared
    for kernel in report["kernels"]:
        assert kernel["cubin"] and kernel["shared"] <= SHARED_BYTES[capability], kernel
        assert kernel["tensor_columns"] <= TENSOR_COLUMNS, kernel
        assert not kernel["spills"], kernel
        # One that starts early reads only weights until it waits. Low-bit ones come as integers.
        starts_early = capability >= 90 and kernel["name"] == "_matmul"
        assert kernel["pdl"] == kernel["waits"] == starts_early, kernel
        assert kernel["early_float_loads"] == (starts_early and kernel["is_plain"]), kernel
        assert not kernel["early_copies"], kernel
    assert report["late"] == []


def declared_kernels():
    sources = (path.read_text() for path in (ROOT / "stage/kernels/gpu").rglob("*.py"))
    return {name for source in sources for name in re.findall(r"@kernel\ndef (\w+)", source)}
