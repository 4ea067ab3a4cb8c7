"""The `pdloop` command."""

import runpy

from pdloop.api.process import BOOTSTRAP


def main() -> None:
    runpy.run_path(BOOTSTRAP)
    from pdloop.cli.app import run

    run()
