"""`pdloop run-batch`, which starts a cluster, sends it a file's requests, and stops it again."""

import asyncio
import json
import signal
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from pd import cluster
from pd.config import Config
from pdloop.cli.batch_files import Job, open_results, read_jobs
from pdloop.client.http import HttpClient, RequestError, max_open_requests
from pdloop.progress import StartupProgress
from stage.api import SetupError

_RETRY_S = 1
_MAX_LOSSES = 3  # of its connection or to a 503, after which a request is left for the next run
_SHOWN_FAILURES = 10


def run_batch(config: Config, source: Path, target: Path, progress: StartupProgress) -> None:
    if not (jobs := read_jobs(source, config.cluster.model)):
        raise SetupError(f"{source} has no requests; check -i")
    try:
        results, done = open_results(target, jobs)
        with results:
            sender = _Sender([job for job in jobs if job.id not in done], len(done), results)
            if sender.unsent:
                sender.serve(config.on_loopback(), progress)
    except OSError as error:
        raise SetupError(f"cannot write {target} ({error.strerror}); check -o") from None
    missing = len(jobs) - sender.succeeded - sender.failed
    print(f"{sender.succeeded} succeeded and {sender.failed} failed; see {target}", file=sys.stderr)
    if missing:
        raise SetupError(f"{missing} requests are missing; run the same command again for those")


class _Sender:
    def __init__(self, jobs: list[Job], succeeded: int, results: BinaryIO) -> None:
        self.succeeded, self.failed, self._results = succeeded, 0, results
        self.unsent, self._is_over = [job for job in jobs if not job.problem], False
        for job in jobs:
            if job.problem:
                self._fail(job, job.problem, "invalid_request")

    def serve(self, config: Config, progress: StartupProgress) -> None:
        """The cluster needs the main thread for its signals, so the requests go from another."""
        sending: list[Future[None]] = []

        def start(url: str) -> None:
            progress.ready(url)
            sending.append(pool.submit(asyncio.run, self._send_all(url, config)))
            sending[0].add_done_callback(stop)

        def stop(_: object) -> None:
            if not self._is_over:
                signal.raise_signal(signal.SIGINT)

        with ThreadPoolExecutor(1) as pool:
            try:
                cluster.serve(config, progress.step, start)
            finally:
                self._is_over = True
        for future in sending:
            future.result()

    async def _send_all(self, url: str, config: Config) -> None:
        client = HttpClient(url, next(iter(config.router.api_keys), None))
        window = max_open_requests(config.stage.max_num_seqs * len(config.cluster.roles))
        jobs, ended = iter(self.unsent), self.succeeded + self.failed

        async def work() -> None:
            for job in jobs:
                if not await self._send(client, job):
                    break
                bar.update()

        with tqdm(total=ended + len(self.unsent), initial=ended, unit="request") as bar:
            try:
                await asyncio.gather(*(work() for _ in range(window)))
            finally:
                await client.aclose()

    async def _send(self, client: HttpClient, job: Job) -> bool:
        """Write a job's result, and return whether there is one. A stopping cluster gives none."""
        losses = 0
        while not self._is_over and losses <= _MAX_LOSSES:
            try:
                reply = json.loads(await client.fetch(job.url, job.body))
            except RequestError as error:
                losses += error.status in (None, 503)
                if error.status not in (None, 429, 503):
                    self._fail(job, str(error), error.cause, error.status)
                    return True
                await asyncio.sleep(_RETRY_S)
            else:
                response = {"status_code": 200, "request_id": reply["id"], "body": reply}
                self._write(job.result(response))
                self.succeeded += 1
                return True
        return False

    def _fail(self, job: Job, problem: str, code: str, status: int | None = None) -> None:
        body = {"error": {"message": problem}}
        response = {"status_code": status, "request_id": job.id, "body": body} if status else None
        self._write(job.result(response, problem, code.lower().replace(" ", "_")))
        self.failed += 1
        if self.failed <= _SHOWN_FAILURES:
            tqdm.write(f"line {job.line}: {problem}", sys.stderr)

    def _write(self, line: bytes) -> None:
        self._results.write(line)
        self._results.flush()
