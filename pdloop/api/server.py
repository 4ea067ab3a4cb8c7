"""The process behind a `Cluster`. It reads its settings, and answers with its URL or an error."""

import json
import os
import signal
import sys
import threading

from pd import cluster, config
from pdloop.progress import StartupProgress, set_up_logging
from stage.api import SetupError


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # it may have been inherited as ignored
    set_up_logging()
    given = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    with os.fdopen(int(sys.argv[1]), "w") as answer, StartupProgress() as progress:

        def ready(url: str) -> None:
            progress.ready(url)
            fields = {"url": url, "api_key": settings.router.api_key}
            print(json.dumps(fields), file=answer, flush=True)

        try:
            settings = config.load(None, given)
            cluster.serve(settings, progress.step, ready)
        except SetupError as error:
            print(json.dumps({"error": str(error)}), file=answer)


def _stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    main()
