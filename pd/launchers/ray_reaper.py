"""A process that kills a private Ray's agents when its own input ends.

The kernel kills the raylet along with the supervisor, but its agents would stay for a minute.
"""

import select
import sys
from contextlib import suppress

import psutil

_POLL_INTERVAL_S = 1


def main(raylet_pid: str) -> None:
    raylet, children = psutil.Process(int(raylet_pid)), set[psutil.Process]()
    while True:
        with suppress(psutil.Error):
            children = {*filter(psutil.Process.is_running, children), *raylet.children()}
        if select.select([sys.stdin], [], [], _POLL_INTERVAL_S)[0]:
            break
    for child in children:
        with suppress(psutil.Error):
            child.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
