"""Checking a model before its weights are downloaded, by building it from tensors without values.

That needs torch, so it is done in a short process of its own, and the supervisor stays small.
"""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from pd.config import Config
from pd.launchers.child import module_command
from stage.api import SetupError
from stage.models.checkpoint import Checkpoint

Headers = Mapping[str, tuple[str, tuple[int, ...]]]


def preflight(checkpoint: Checkpoint, headers: Headers | None, config: Config) -> None:
    """Raise `SetupError` if a worker would refuse the config, or weights with these headers."""
    how = config.stage.quantization, config.cluster.degrees
    fields = str(checkpoint.folder), checkpoint.overrides, headers, *how
    request = msgspec.json.encode(fields)
    ended = subprocess.run(module_command(__name__), input=request, stdout=subprocess.PIPE)
    if ended.stdout:
        raise SetupError(ended.stdout.decode())


def _main() -> None:
    from stage.weights import check_model

    kind = tuple[str, dict[str, Any], Headers | None, str | None, list[int]]
    folder, overrides, headers, quantization, degrees = msgspec.json.decode(
        sys.stdin.buffer.read(), type=kind
    )
    try:
        check_model(Checkpoint(Path(folder), overrides), headers, quantization, degrees)
    except SetupError as error:
        sys.stdout.buffer.write(str(error).encode())


if __name__ == "__main__":
    _main()
