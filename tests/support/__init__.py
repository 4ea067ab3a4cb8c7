"""What the tests share."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
# Reference data, which a user's clone does not have. A copy inside the checkout travels with it.
SHARED = ROOT / "shared" if (ROOT / "shared").is_dir() else ROOT.parent / "shared"
