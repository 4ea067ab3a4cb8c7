"""The process behind a `Cluster`. It reads its settings, and answers with its URL or an error."""

import json
import logging
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

from pd import cluster, config
from pd.logs import set_up_logging
from pdloop.progress import StartupProgress
from stage.api import SetupError

log = logging.getLogger(__name__)

_QUIET = "log_level=warning"  # unless the caller asks for a line for each request
_POLL_INTERVAL_S = 0.2


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # it may have been inherited as ignored
    descriptor, owner = map(int, sys.argv[1:])
    threading.Thread(target=_stop_with, args=[owner], daemon=True).start()
    with Connection(descriptor) as caller:
        try:
            _serve(caller)
        except SetupError as error:
            caller.send_bytes(json.dumps({"error": str(error)}).encode())


def _serve(caller: Connection) -> None:
    notes: list[str] = []
    settings = config.load(None, json.loads(caller.recv_bytes()), [_QUIET], notes.append)
    set_up_logging(settings.cluster.logs)
    for note in notes:
        log.warning("%s", note)
    with StartupProgress(settings.cluster.log_format) as progress:

        def ready(url: str) -> None:
            progress.ready(url)
            router = settings.router
            key = next(iter(router.api_keys), None)
            fields = {"url": url, "api_key": key, "admin_key": router.admin_key}
            fields["certificate"] = router.ssl_certfile
            caller.send_bytes(json.dumps(fields).encode())

        cluster.serve(settings, progress.step, ready)


def _stop_with(owner: int) -> None:
    """Watch the owner itself. A pipe from it would stay open in any process that it has forked."""
    while os.getppid() == owner:
        time.sleep(_POLL_INTERVAL_S)
    os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    main()
