"""A real `pdloop serve`, driven as a user drives it."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path

import anthropic
import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from pd.host.resources import cpu_seconds
from tests.support.serving import forked

_SCRIPT = Path(sys.executable).with_name("pdloop")  # scripts/check_gpu.sh may run with none
SERVE = [str(_SCRIPT), "serve"] if _SCRIPT.exists() else [sys.executable, "-m", "pdloop", "serve"]
KEY = "a-secret"
# For tests that stop a worker to hold it back. No timeout may then do the work of an abort.
PATIENT = ["--set", "router.worker_timeout_s=300", "--set", "handoff.lease_timeout_s=300"]
PATIENT += ["--set", "router.worker_silence_s=300"]
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}


def until(condition, seconds=30, pause_s=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause_s)
    return result


def at_once(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def events(response):
    for line in response.iter_lines():
        if line and not line.startswith(":"):
            data = line.removeprefix("data: ")
            yield data if data == "[DONE]" else json.loads(data)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def stopped(server, role=None):
    """Freeze the workers of a role, or all."""
    with ExitStack() as thaw:
        for process in (psutil.Process(worker["pid"]) for worker in server.workers(role)):
            freeze(process)
            thaw.callback(process.resume)
        yield


def freeze(process):
    process.suspend()
    until(lambda: process.status() == psutil.STATUS_STOPPED)


def placed_together(server, function, items):
    """Like `at_once`, but no request ends before all have workers. The server must be PATIENT."""
    with ThreadPoolExecutor(len(items)) as pool, stopped(server):
        results = pool.map(function, items)
        until(lambda: server.sample("num_requests_waiting") == len(items))
    return list(results)


def certificate(folder):
    """Make a self-signed certificate for loopback, and return its file and its key's."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on the path")
    certfile, keyfile = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext"
    files = "-out", certfile, "-keyout", keyfile
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1", *files], check=True)
    return certfile, keyfile


class Server:
    def __init__(self, process, log, verify=True):
        self._verify = verify
        self.process = process
        self._log = log
        self._killed = 0

    @property
    def log(self):
        return self._log.read_text()

    def wait_until_ready(self):
        until(lambda: "ready at" in self.log or self.process.poll() is not None, seconds=240)
        assert self.process.poll() is None, self.log
        self.url = until(lambda: re.search(r"ready at ([^\s\"]+)[\"\n]", self.log))[1]
        headers = {"Authorization": f"Bearer {KEY}"}  # a server with no key ignores it
        self.http = httpx.Client(
            base_url=self.url,
            headers=headers,
            timeout=120,
            trust_env=False,
            limits=httpx.Limits(),
            verify=self._verify,
        )
        self.model = self.http.get("/v1/models").json()["data"][0]["id"]

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key=KEY, max_retries=0)

    def workers(self, role=None):
        workers = self.http.get("/cluster").json()["workers"]
        return [worker for worker in workers if role in (None, worker["role"])]

    def routers(self):
        return self.http.get("/cluster").json()["routers"]

    @property
    def router(self):
        """The process of its only router."""
        (router,) = self.routers()
        return psutil.Process(router["pid"])

    def kill(self, worker, how=signal.SIGKILL):
        self.expect_failures(1)
        os.kill(worker["pid"], how)

    def scale(self, **counts):
        response = self.http.post("/cluster/scale", json=counts)
        assert response.status_code == 200, response.text
        return response.json()["workers"]

    def expect_failures(self, count):
        self._killed += count

    def wait_until_whole(self):
        """Until every failure has been noticed, and every slot has a warm worker again."""
        seldom = partial(until, pause_s=0.1)  # since each look takes CPU from the worker's start
        seldom(lambda: self.count("worker_failures") == self._killed, seconds=60)
        seldom(lambda: all(worker["state"] == "ready" for worker in self.workers()), seconds=120)

    def count(self, name, **labels):
        return self.sample(f"{name}_total", **labels)

    def sample(self, name, **labels):
        return dict(self.samples(**labels))[name]

    def samples(self, **labels):
        """The values of /metrics that have these labels, summed over all others."""
        totals = Counter()
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in (
                each for each in family.samples if labels.items() <= each.labels.items()
            ):
                totals[sample.name.removeprefix("pdloop_").removeprefix("vllm:")] += sample.value
        return totals

    def post(self, prompt, **fields):
        return self.http.post("/v1/completions", json={"prompt": prompt, **GREEDY, **fields})

    def stream(self, prompt, **fields):
        body = {"prompt": prompt, "stream": True, **GREEDY, **fields}
        return self.http.stream("POST", "/v1/completions", json=body)

    def connect(self, prompt, withhold=0, **fields):
        """Send a request on a bare socket, which the test can close at any moment."""
        body = json.dumps({"prompt": prompt, **GREEDY, **fields})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
        head += f"Content-Length: {len(body)}\r\n\r\n"
        client = socket.create_connection((self.http.base_url.host, self.http.base_url.port))
        client.sendall((head + body[: len(body) - withhold]).encode())
        return client

    def complete(self, prompt, **fields):
        """The one choice of a healthy request."""
        response = self.post(prompt, **fields)
        assert response.status_code == 200, response.text
        (choice,) = response.json()["choices"]
        assert choice["pdloop"]["resumes"] == 0
        return choice

    def assert_nothing_held(self):
        """The leak check that ends every cluster test."""

        def held():
            return [w for w in self.workers() if w["requests"] or w["pages_used"] or w["leases"]]

        began, cluster = time.monotonic(), self.http.get("/cluster").json()
        pids = [pid for worker in cluster["workers"] for pid in worker["pids"]]
        cpu_s = sum(map(cpu_seconds, pids))
        longest_s = min(cluster["settings"]["handoff"]["lease_timeout_s"] / 2, 60)

        def is_overdue():
            """Before a forgotten lease expires, or a forgotten request has had time to end."""
            waited_s, used_s = time.monotonic() - began, sum(map(cpu_seconds, pids)) - cpu_s
            return waited_s > 5 and (waited_s > longest_s or used_s > 2)

        while (holding := held()) and not is_overdue():
            time.sleep(0.02)
        assert not holding
        assert self.count("worker_failures") == self._killed
        assert "Traceback" not in self.log


@contextmanager
def serve(*options, wait=True, verify=True, variables=None, prefix=(), **popen):
    """Ends with the leak check if the server still runs, and always with no process left.

    Its processes are forked with their imports done, and `variables` are then added to their
    environment. With a prefix, a device or an option of `Popen`, they start as a user's do.
    """
    arguments = ["--port", "0", *map(str, options)]
    if "--device" not in options:  # several clusters run at once, and a GPU fits one
        arguments += ["--device", "cpu"]
    environment = {**os.environ, **(variables or {})}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as output:
            if prefix or popen or "--device" in options:
                popen = {"env": environment, "stdout": output, "stderr": output} | popen
                process = subprocess.Popen([*prefix, *SERVE, *arguments], **popen)
            else:
                process = forked.Command(["serve", *arguments], log, environment)
        server, children = Server(process, log, verify), []
        try:
            if wait:
                server.wait_until_ready()
            yield server
            if wait and process.poll() is None:
                server.assert_nothing_held()
                children = [pid for worker in server.workers() for pid in worker["pids"]]
                children += [router["pid"] for router in server.routers()]
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(20)
            finally:
                process.kill()
                print(server.log)
        until(lambda: not any(map(is_running, children)))
