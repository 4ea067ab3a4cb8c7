"""What the tests share."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"  # reference data, which a user's clone does not have
