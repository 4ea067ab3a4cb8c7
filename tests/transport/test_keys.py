"""Channels over TCP with CURVE."""

import socket
import time
from contextlib import closing, suppress
from dataclasses import dataclass

import pytest
import zmq

from tests.support.serving.cluster import until
from transport.channel import Channel
from transport.codec import Codec
from transport.keys import CurveKeys


@dataclass(frozen=True)
class Word:
    text: str


CODEC, KEYS = Codec(1, Word), CurveKeys.generate()


class KnowsThePublicKey:
    def configure_client(self, client):
        CurveKeys.generate().configure_client(client)
        client.set(zmq.CURVE_SERVERKEY, KEYS.public.encode())


@pytest.fixture
def server():
    with closing(Channel("server", CODEC, KEYS)) as channel:
        channel.address = channel.bind("tcp://127.0.0.1:*")
        yield channel


def call(server, name, keys):
    client = Channel(name, CODEC, keys)
    client.has_broken = client.never_reconnect()
    client.connect("server", server.address)
    client.send("server", Word(name))
    return closing(client)


@pytest.mark.parametrize("keys", [None, CurveKeys.generate(), KnowsThePublicKey()])
def test_a_process_without_the_secret_is_turned_away_unheard(server, keys):
    with call(server, "stranger", keys) as stranger, call(server, "worker", KEYS) as worker:
        until(stranger.has_broken)
        assert until(lambda: list(server.receive())) == [("worker", Word("worker"))]
        server.send("worker", Word("welcome"))
        assert until(lambda: list(worker.receive())) == [("server", Word("welcome"))]
        assert not worker.has_broken() and not list(server.receive())


def test_a_connection_that_has_ended_is_not_made_again(server):
    """What was sent in between would be lost without a word."""
    with call(server, "worker", KEYS) as worker:
        until(lambda: list(server.receive()))
        server.close()
        until(worker.has_broken)
        port = int(server.address.rpartition(":")[2])

        def listen():
            with suppress(OSError):  # ZeroMQ closes its listener in the background
                return socket.create_server(("127.0.0.1", port))

        with until(listen) as again, pytest.raises(BlockingIOError):
            again.setblocking(False)
            time.sleep(0.5)
            again.accept()


def test_a_connection_that_is_refused_counts_as_broken(server):
    server.close()
    with call(server, "worker", KEYS) as worker:
        until(worker.has_broken)


def test_the_secret_is_not_shown():
    assert KEYS.secret not in repr(KEYS)
