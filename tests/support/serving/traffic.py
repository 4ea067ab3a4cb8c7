"""Streams that never let up, each checked against one engine's answer."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.engines import local
from tests.support.serving.cluster import events, until

PROMPTS = [[(11 * at + length) % 200 for at in range(length)] for length in (3, 40, 70, 300)]
SAMPLING = {"max_tokens": 150, "temperature": 0.8, "seed": 5}


def expected_tokens(folder):
    results = local.generate(local.load(folder).create_engine(local.NoPeers()), PROMPTS, **SAMPLING)
    return [[token.id for token in tokens] for tokens in results]


class Traffic:
    def __init__(self, server, expected):
        self.ended = []  # the `pdloop` field of each stream
        self.is_over = threading.Event()
        self.clients = []
        self._server, self._expected = server, expected

    def run(self, number):
        while not self.is_over.is_set():
            with self._server.stream(PROMPTS[number], **SAMPLING) as response:
                *chunks, last = events(response)
            assert last == "[DONE]", last
            choices = [chunk["choices"][0] for chunk in chunks]
            assert [t for choice in choices for t in choice["token_ids"]] == self._expected[number]
            self.ended.append(choices[-1]["pdloop"])

    def wait_for_resume(self):
        """The stream may have ended before this call, while the test still caused the fault."""
        self.wait_for(lambda ended: ended["resumes"], since=0)

    def wait_for(self, condition=lambda _: True, streams=1, since=None):
        """Until that many more streams have ended that way."""
        since = len(self.ended) if since is None else since

        def have_ended():
            for client in self.clients:
                assert not client.done(), client.exception()
            return sum(map(bool, map(condition, self.ended[since:]))) >= streams

        until(have_ended, seconds=60)


@contextmanager
def traffic(server, expected):
    running = Traffic(server, expected)
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        running.clients = [pool.submit(running.run, number) for number in range(len(PROMPTS))]
        try:
            running.wait_for()
            yield running
        finally:
            running.is_over.set()
    for client in running.clients:
        client.result()
    server.assert_nothing_held()


def scale_up_and_down(server, running):
    """From 1P1D to 2P2D and back. Each new worker gets requests, and each removed one is gone."""
    before = {worker["id"] for worker in server.workers()}
    workers = server.scale(prefill=2, decode=2)
    assert sorted((each["role"], each["state"]) for each in workers) == sorted(
        [("prefill", "ready"), ("decode", "ready")] * 2
    )
    (new,) = (w["id"] for w in workers if w["id"] not in before and w["role"] == "decode")
    running.wait_for(lambda ended: ended["decode"] == new)
    kept = server.scale(prefill=1, decode=1)
    assert sorted(worker["role"] for worker in kept) == ["decode", "prefill"]
    running.wait_for(streams=len(PROMPTS))
    return {worker["pid"] for worker in workers} - {worker["pid"] for worker in kept}
