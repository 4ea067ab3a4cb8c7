"""The lowest Triton that pyproject.toml allows, which scripts/setup.sh also installs."""

import re
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

VERSION = re.search(r'"triton>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]


def folder():
    """Return the folder to put on PYTHONPATH."""
    if not (found := Path(sys.prefix, "lowest-triton")).exists():
        pytest.skip(f"Triton {VERSION} is not installed; run the tests with scripts/test.sh")
    return found
