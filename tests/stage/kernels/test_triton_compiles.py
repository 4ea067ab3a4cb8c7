"""Every launch of the real models, and every candidate, compiled for GPUs that are not there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from stage.kernels.gpu import attention, experts, kv_write, matmul, rowwise, sampling, weights
from tests.support import ROOT

pytestmark = pytest.mark.slow

SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # for one program; sm_86 and sm_89 have the least


@pytest.mark.parametrize("capability", [80, 90])
def test_triton_kernels_compile_in_both_16_bit_types_and_only_during_the_warm_up(capability):
    command = [sys.executable, "-m", "tests.support.devices.dry_run", str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    report = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))

    declared = {
        name
        for module in (attention, rowwise, sampling, kv_write, matmul, experts, weights)
        for name, value in vars(module).items()
        if isinstance(value, triton.KernelInterface) and is_launched(module, name)
    }
    assert {kernel["name"] for kernel in report["kernels"]} == declared
    assert all(kernel["cubin"] for kernel in report["kernels"])
    assert max(kernel["shared"] for kernel in report["kernels"]) <= SHARED_BYTES[capability]
    for kernel in report["kernels"]:  # one that starts early reads only weights until it waits
        starts_early = capability == 90 and kernel["name"] == "_matmul"
        assert kernel["pdl"] == kernel["waits"] == starts_early
        assert kernel["early_loads"] == (kernel["weight_tensors"] if starts_early else 0)
        assert not kernel["early_copies"]
    assert report["late"] == []


def is_launched(module, name):
    return f"@kernel\ndef {name}(" in Path(module.__file__).read_text()
