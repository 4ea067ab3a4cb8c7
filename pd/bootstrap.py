"""Importing pdloop's packages from beside this file, so that no user's `stage.py` shadows them.

Each of our processes runs this file first, by its path, since a user's `pd.py` could take its name.
`python -P bootstrap.py MODULE` then runs that module. The Python API's caller never runs it.
"""

import runpy
import sys
from importlib import import_module
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
for package in ("pdloop", "pd", "router", "stage", "transport"):
    import_module(package)
del sys.path[0]  # Libraries keep their usual order.

if __name__ == "__main__":
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
