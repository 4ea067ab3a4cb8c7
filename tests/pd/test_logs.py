"""Users' text stays text in the log, and a log that nobody reads stalls nothing."""

import json
import logging
import subprocess
import sys

from pd.logs import Formatter

RECORD = {"msg": "request", "levelname": "INFO", "fields": {"id": 'a b="c"\n\x1b', "status": 200}}
FLOOD = """
import logging
from pd.logs import LogSettings, set_up_logging

set_up_logging(LogSettings())
for _ in range(20000):
    logging.getLogger("router.monitoring.request_log").info("a line that fills the pipe")
print("done", flush=True)
"""


def test_a_field_cannot_forge_another_field_or_line():
    record = logging.makeLogRecord(RECORD)
    text = Formatter("text", "decode-1").format(record)
    assert text.endswith(r' INFO decode-1: request id="a b=\"c\"\n\u001b" status=200')
    assert json.loads(Formatter("json").format(record)).items() >= RECORD["fields"].items()


def test_a_full_pipe_holds_up_neither_requests_nor_the_exit():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FLOOD], **pipes) as process:
        assert process.stdout.readline() == b"done\n"
        assert process.wait(30) == 0
