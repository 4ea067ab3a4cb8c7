"""The process behind a `Cluster`. It reads its settings, and answers with its URL or an error."""

import json
import logging
import os
import signal
import sys
import threading
import time
from typing import Any, TextIO

from pd import cluster, config
from pd.logs import set_up_logging
from pdloop.progress import StartupProgress
from stage.api import SetupError

log = logging.getLogger(__name__)

_QUIET = "log_level=warning"  # unless the caller asks for a line for each request
_POLL_INTERVAL_S = 0.2


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # it may have been inherited as ignored
    answer_file, owner = map(int, sys.argv[1:])
    given = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_stop_with, args=[owner], daemon=True).start()
    with os.fdopen(answer_file, "w") as answer:
        try:
            _serve(given, answer)
        except SetupError as error:
            print(json.dumps({"error": str(error)}), file=answer)


def _serve(given: dict[str, Any], answer: TextIO) -> None:
    notes: list[str] = []
    settings = config.load(None, given, [_QUIET], notes.append)
    set_up_logging(settings.cluster.logs)
    for note in notes:
        log.warning("%s", note)
    with StartupProgress(settings.cluster.log_format) as progress:

        def ready(url: str) -> None:
            progress.ready(url)
            router = settings.router
            key = next(iter(router.api_keys), None)
            fields = {"url": url, "api_key": key, "certificate": router.ssl_certfile}
            print(json.dumps(fields), file=answer, flush=True)

        cluster.serve(settings, progress.step, ready)


def _stop_with(owner: int) -> None:
    """Watch the owner itself. A pipe from it would stay open in any process that it has forked."""
    while os.getppid() == owner:
        time.sleep(_POLL_INTERVAL_S)
    os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    main()
