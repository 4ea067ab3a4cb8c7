"""Hosts as network namespaces. None has a way out, and each ends with all that runs in it."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.serving.cluster import until

_CLONE_NEWNET = 0x40000000
_TOKEN = uuid.uuid4().hex
RAY = str(Path(sys.executable).with_name("ray"))


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class Host:
    def __init__(self, folder):
        self.name, self.folder = f"pdloop-{uuid.uuid4().hex[:8]}", folder
        self.prefix = ["ip", "netns", "exec", self.name, "env", f"RAY_AUTH_TOKEN={_TOKEN}"]

    def ip(self, *words):
        return ip("-n", self.name, *words)

    def wire(self, other, ours, theirs):
        """A link named `wire` on both."""
        self.ip("link", "add", "wire", "type", "veth", "peer", "wire", "netns", other.name)
        for host, address in ((self, ours), (other, theirs)):
            host.address = address
            host.ip("address", "add", f"{address}/24", "dev", "wire")
            host.ip("link", "set", "wire", "addrgenmode", "none")  # so that IPv6 is silent
            host.ip("link", "set", "wire", "up")

    def counters(self):
        return json.loads(self.ip("-json", "-statistics", "link", "show", "wire"))[0]["stats64"]

    def pids(self):
        return list(map(int, ip("netns", "pids", self.name).split()))

    def program(self, name):
        pids, running = self.pids(), psutil.process_iter(["name"])
        (found,) = (each for each in running if each.pid in pids and each.info["name"] == name)
        return found

    def crash(self):
        """Only this test has started anything in the namespace."""

        def is_empty():
            for pid in (pids := self.pids()):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not pids

        until(is_empty)

    def start_ray(self, *options):
        """With a cluster file in its home, Ray does not ask the clouds' metadata addresses."""
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        kernels = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
        environment = os.environ | {"HOME": str(self.folder), "XDG_CACHE_HOME": str(kernels)}
        environment["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9"  # it reports the opt-out
        # Two namespaces share a kernel, so UCX would find its way around the link.
        environment["UCX_TLS"] = "tcp"
        environment["RAY_worker_niceness"] = "0"  # or its workers starve beside other tests
        command = [RAY, "start", "--node-ip-address", self.address, "--disable-usage-stats"]
        command += ["--object-store-memory", str(80 * 2**20), *map(str, options)]
        run = subprocess.run([*self.prefix, *command], env=environment, capture_output=True)
        assert run.returncode == 0, run.stdout + run.stderr

    @contextmanager
    def entered(self):
        """For this thread, and the threads that it starts."""
        setns = ctypes.CDLL(None).setns
        with Path("/proc/thread-self/ns/net").open() as own:
            with Path("/run/netns", self.name).open() as theirs:
                assert setns(theirs.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(own.fileno(), _CLONE_NEWNET) == 0


@contextmanager
def hosts(count):
    if not shutil.which("ip"):
        pytest.skip("there is no `ip`, to make network namespaces with")
    with ExitStack() as cleanup:
        made = []
        for _ in range(count):
            host = Host(Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))))
            try:
                ip("netns", "add", host.name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"this user may not make network namespaces: {error.stderr.strip()}")
            cleanup.callback(ip, "netns", "delete", host.name)
            cleanup.callback(host.crash)
            host.ip("link", "set", "lo", "up")
            made.append(host)
        yield made
