"""Checking a model before its weights are downloaded, by building it from tensors without values.

That needs torch, so it is done in a short process of its own, and the supervisor stays small.
"""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from pd.config import Config
from pd.host.child import ChildProcess, receive_spec
from stage.api import SetupError
from stage.models.checkpoint import Checkpoint

Headers = Mapping[str, tuple[str, tuple[int, ...]]]


class _ModelToCheck(Struct):
    folder: str
    overrides: Mapping[str, Any]
    headers: Headers | None
    quantization: str | None
    degrees: Sequence[int]


def preflight(checkpoint: Checkpoint, headers: Headers | None, config: Config) -> None:
    """Raise `SetupError` if a worker would refuse the config, or weights with these headers."""
    folder, quantization = str(checkpoint.folder), config.stage.quantization
    spec = _ModelToCheck(
        folder, checkpoint.overrides, headers, quantization, config.cluster.degrees
    )
    with (child := ChildProcess(__name__, spec, stdout=subprocess.PIPE)).socket:
        if refusal := child.communicate()[0]:
            raise SetupError(refusal.decode())


def _main() -> None:
    spec = receive_spec(_ModelToCheck)
    from stage.weights import check_model

    try:
        checkpoint = Checkpoint(Path(spec.folder), spec.overrides)
        check_model(checkpoint, spec.headers, spec.quantization, spec.degrees)
    except SetupError as error:
        sys.stdout.buffer.write(str(error).encode())


if __name__ == "__main__":
    _main()
