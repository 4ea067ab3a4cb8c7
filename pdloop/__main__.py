import sys

if not sys.flags.safe_path:
    del sys.path[0]  # `python -m` puts the user's folder first, where it could shadow any module.

from pdloop.cli import main

main()
