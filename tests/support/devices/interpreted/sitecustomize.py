"""Puts a cluster's workers on the Triton kernels, under the interpreter, and their pools in host
memory. Python runs this at start-up when its folder is on PYTHONPATH.
"""

import os
import sys


def _interpret():
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    from tests.support.devices import gpu

    # isort: split
    import triton

    import stage.devices
    from stage.devices.reference import ReferenceDevice

    class Interpreted(gpu.UntunedGpu):
        """It runs each call at once, since interpreting each bucket's capture would take long."""

        create_stream = ReferenceDevice.create_stream

    print(f"interpreted by Triton {triton.__version__}", file=sys.stderr)
    stage.devices.open_device = lambda *_: Interpreted(gpu.LateCuda(), 2**34, 1)


if "pd.worker.process" in sys.orig_argv:
    _interpret()
