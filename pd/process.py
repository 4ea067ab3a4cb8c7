"""A worker's process: `python -m pd.process`, with its spec on standard input."""

import logging
import os
import sys
import threading

import msgspec

from pd.spec import WorkerSpec
from router.messages import CODEC, ROUTER, Unfit
from stage.api import SetupError
from transport.channel import Channel

log = logging.getLogger(__name__)


def main() -> None:
    spec = msgspec.json.decode(sys.stdin.buffer.readline(), type=WorkerSpec)
    # OpenMP counts the cores at import, and any threads beyond them would sleep between kernels.
    os.sched_setaffinity(0, [core for each in (spec.share, *spec.lenders) for core in each.cores])
    logging.basicConfig(format=f"{spec.id}: %(message)s")
    threading.Thread(target=_follow_launcher, daemon=True).start()

    channel = Channel(spec.id, CODEC)
    channel.connect(ROUTER, spec.router)
    channel.send(ROUTER, Unfit(_serve(spec, channel)))
    _follow_launcher()  # which ends this process once the router has heard the reason


def _serve(spec: WorkerSpec, channel: Channel) -> str:
    try:
        from pd.worker import Worker  # torch sizes its thread pool at import

        return Worker(spec, channel).run()
    except SetupError as error:
        return str(error)
    except Exception as error:
        log.exception("crashed")
        return f"it crashed with {error!r}"


def _follow_launcher() -> None:
    """Standard input ends when the launcher does, however that happens."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)  # no finalisers: they would release memory that reads may still touch


if __name__ == "__main__":
    main()
