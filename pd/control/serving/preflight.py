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
from stage.settings import StageSettings

Headers = Mapping[str, tuple[str, tuple[int, ...]]]


class _ModelToCheck(Struct):
    folder: str
    overrides: Mapping[str, Any]
    headers: Headers | None
    settings: StageSettings
    degrees: Sequence[int]


def preflight(checkpoint: Checkpoint, headers: Headers | None, config: Config) -> None:
    """Raise `SetupError` if the cluster would refuse these files, or weights with these headers."""
    folder, degrees = str(checkpoint.folder), config.cluster.degrees
    spec = _ModelToCheck(folder, checkpoint.overrides, headers, config.stage, degrees)
    with (child := ChildProcess(__name__, spec, stdout=subprocess.PIPE)).socket:
        if refusal := child.communicate()[0]:
            raise SetupError(refusal.decode())


def _main() -> None:
    spec = receive_spec(_ModelToCheck)
    from router.text.tokenizer import check_tokenizer_file
    from stage.startup.opening import check_model

    try:
        checkpoint = Checkpoint(Path(spec.folder), spec.overrides)
        check_model(checkpoint, spec.headers, spec.settings, spec.degrees)
        if spec.settings.load_format != "dummy":
            check_tokenizer_file(checkpoint.folder)
    except SetupError as error:
        sys.stdout.buffer.write(str(error).encode())


if __name__ == "__main__":
    _main()
