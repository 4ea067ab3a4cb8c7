"""A rank's process, which a launcher starts with a `WorkerSpec`."""

import gc
import logging
import threading

from pd.handoff.messages import rank_name
from pd.host.child import receive_spec
from pd.host.lending import pin
from pd.logs import set_up_logging
from pd.worker.messages import CODEC, HEARTBEAT_SUFFIX, SUPERVISOR
from pd.worker.spec import WorkerSpec
from pd.worker.watchdog import Watchdog
from router.supervision import FatalError
from stage.api import NeedsRestart, SetupError
from transport.channel import Channel

log = logging.getLogger(__name__)


def main() -> None:
    spec = receive_spec(WorkerSpec)
    if spec.cores:
        pin([spec.cores.initial.own])
    name = rank_name(spec.id, spec.rank)
    set_up_logging(spec.logs, name)
    threading.current_thread().name = "engine"

    channel = Channel(name, CODEC, spec.keys)
    heartbeats = Channel(name + HEARTBEAT_SUFFIX, CODEC, spec.keys)
    checks = [link.never_reconnect() for link in (channel, heartbeats)]
    for link in (channel, heartbeats):
        link.connect(SUPERVISOR, spec.supervisor)
    watchdog = Watchdog(heartbeats, spec.timeout_s, lambda: any(broken() for broken in checks))
    watchdog.start()
    channel.send(SUPERVISOR, _serve(spec, channel, watchdog))
    # Wait to be killed. On a normal exit, finalisers would free memory that reads may still touch.
    threading.Event().wait()


def _serve(spec: WorkerSpec, channel: Channel, watchdog: Watchdog) -> FatalError:
    try:
        gc.disable()  # the collector would walk torch's objects again and again as torch loads
        from pd.worker.rank import SecondaryRank  # torch sizes its thread pool at import
        from pd.worker.worker import Worker

        gc.freeze()
        gc.enable()
        worker = SecondaryRank(spec) if spec.rank else Worker(spec, channel)
        watchdog.watch(worker.loops())
        return FatalError(worker.run())
    except SetupError as error:
        return FatalError(str(error), is_planned=isinstance(error, NeedsRestart))
    except Exception as error:
        log.exception("crashed")
        return FatalError(f"it crashed with {error!r}")


if __name__ == "__main__":
    main()
