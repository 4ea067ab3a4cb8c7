"""Starts a cluster's processes as forks of one that has already imported what they need.

Imports are nine tenths of the work of starting a tiny model. Each process is still a real child of
its supervisor, with its own session, environment, descriptors and exit status. Only the `exec` is
left out, so a test of what happens during imports needs a cluster that is started afresh.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import site
import subprocess
import sys
import tempfile
import traceback
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

from pd.host.child import module_command

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "pdloop.cli.app",
        "pd.cluster",
        "pd.worker.rank",
        "pd.worker.worker",
        "pd.worker.collectives",
        "stage.devices.cpu",
        "router.app",
        "router.http.server",
        "pydantic.v1",  # which FastAPI imports for its first route with a parameter
        "pd.grammars.builders",
        "transformers.tokenization_utils_tokenizers",
    ]
)
_FORKED = list(
    map(module_command, ["pd.worker.process", "pd.router.process", "pd.control.serving.preflight"])
)
_START_CHILD = subprocess.Popen.__init__


class Command:
    """A `pdloop` command that writes to a log. It has the methods of `Popen` that tests use."""

    def __init__(self, arguments, log, environment):
        self._process = CONTEXT.Process(target=_run_command, args=(arguments, log, environment))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("pdloop", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run_command(arguments, log, environment):
    from pdloop.cli import main

    gc.freeze()  # or each collection would copy the pages that this process shares
    with log.open("a") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    _set_environment(environment)
    warnings.filterwarnings("ignore", ".* use of fork", DeprecationWarning)
    subprocess.Popen.__init__ = _start_child
    sys.argv = ["pdloop", *arguments]
    main()


def _set_environment(environment):
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    tempfile.tempdir = None


def _start_child(child, command, **options):
    """A child that is one of ours runs its module at the moment when it would `exec`."""
    if list(command)[:-1] in _FORKED:  # the last argument is its parent's id
        environment, kept = dict(options.get("env") or os.environ), options.get("pass_fds", ())
        options["restore_signals"] = False  # Python ignores SIGPIPE again as it starts
        options["preexec_fn"] = partial(_run_module, list(command), environment, kept)
    _START_CHILD(child, command, **options)


def _run_module(command, environment, descriptors):
    status = 1
    try:
        gc.freeze()  # the supervisor's garbage must never close a descriptor that is ours by then
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        _close_inherited(kept={0, 1, 2, *descriptors})
        sys.stdin, sys.stdout = open(0, closefd=False), open(1, "w", closefd=False)  # noqa: SIM115
        subprocess.Popen.__init__ = _START_CHILD
        _set_environment(environment)
        if threads := os.environ.get("OMP_NUM_THREADS"):  # which torch reads only at import
            sys.modules["torch"].set_num_threads(int(threads))
        sys.orig_argv, sys.argv = command, command[-2:]
        for module in ("sitecustomize", command[-2]):
            sys.modules.pop(module, None)
        site.execsitecustomize()
        runpy.run_module(command[-2], run_name="__main__")
        sys.stdout.flush()
        status = 0
    except SystemExit as ending:
        status = ending.code
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status if isinstance(status, int) else 1)


def _close_inherited(kept):
    """libuv makes a pipe for itself just after a fork, and aborts if that is gone."""
    inherited = set(_open_files(os.getppid()).values())
    for descriptor, file in _open_files("self").items():
        if descriptor not in kept and (file in inherited or not file.startswith("pipe:")):
            os.close(descriptor)


def _open_files(process):
    files = {}
    for link in list(Path(f"/proc/{process}/fd").iterdir()):
        with suppress(FileNotFoundError):
            files[int(link.name)] = str(link.readlink())
    return files
