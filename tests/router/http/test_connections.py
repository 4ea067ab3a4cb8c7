"""Limits on connections, through real sockets to a server that echoes bodies."""

import asyncio
import http.client
import json
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager

import pytest
import uvloop
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from router.counters import Resource, SharedCounters
from router.http import connections
from router.http.connections import _MIN_IDLE_S, ConnectionTable
from router.http.listener import Listener
from router.http.server import HttpServer
from router.settings import RouterSettings
from tests.support.serving.cluster import until

POST = b"POST / HTTP/1.1\r\nHost: x\r\n"
HELLO = POST + b"Content-Length: 5\r\n\r\nhello"
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


async def echo(scope, receive, send):
    try:
        await Response(await Request(scope, receive).body())(scope, receive, send)
    except ClientDisconnect:
        return


@contextmanager
def serve_in_thread(listener, settings, counters):
    """Yield the table of the server's connections."""
    table, stopped = Future(), Future()

    async def serve():
        server = HttpServer(listener, settings, lambda status: f"id-{status}", counters)
        server.serve(echo)
        table.set_result(server._table)
        await asyncio.wrap_future(stopped)
        await server.stop()

    thread = threading.Thread(target=lambda: uvloop.run(serve()), daemon=True)
    thread.start()
    try:
        yield table.result(30)
    finally:
        stopped.set_result(None)
        thread.join()


@contextmanager
def echoing(routers=1, **given):
    """Yield a function that connects, and sends some bytes."""
    settings = RouterSettings(port=0, **given)
    with (
        closing(Listener(settings)) as listener,
        ExitStack() as servers,
        ExitStack() as clients,
    ):
        counters = SharedCounters.create(routers).descriptor
        tables = [
            servers.enter_context(
                serve_in_thread(listener, settings, SharedCounters(counters, row))
            )
            for row in range(routers)
        ]

        def connect(data=b""):
            client = socket.create_connection(("127.0.0.1", listener.port), timeout=20)
            clients.enter_context(client).sendall(data)
            return client

        def wait_for(busy, idle):
            """Until the servers have so many connections with a request, and without one."""

            def counts():
                resting = sum(len(table.idle) for table in tables)
                return SharedCounters(counters, 0).total(Resource.CONNECTIONS) - resting, resting

            until(lambda: counts() == (busy, idle))

        connect.wait_for = wait_for
        yield connect


def reply(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response.status, response.read()


def assert_refused(client, status, words):
    found, body = reply(client)
    assert found == status and words in json.loads(body)["error"]["message"]


def is_closed(client):
    try:
        return client.recv(1) == b""
    except ConnectionError:
        return True


@pytest.mark.parametrize("cut", [1, 60, None])
@pytest.mark.parametrize(
    "body",
    [b"Content-Length: 2\r\n\r\nhi", b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"],
)
@pytest.mark.parametrize("offer", [H2C, b"Connection: Upgrade\r\nUpgrade: websocket\r\n"])
def test_an_offer_of_another_protocol_is_ignored_and_the_body_is_read(offer, body, cut):
    request = POST + offer + body
    with echoing() as connect:
        client = connect(request[: cut and -cut])
        assert reply(connect(HELLO)) == (200, b"hello")  # so it has read the first part alone
        client.sendall(request[-cut:] if cut else b"")
        assert reply(client) == (200, b"hi")
        client.sendall(HELLO)
        assert reply(client) == (200, b"hello")


@pytest.mark.parametrize(
    "start",
    [
        b"GET /",
        POST + b"X-Long: ",
        POST + b"Transfer-Encoding: chunked\r\n\r\n0\r\nX-Trailer: ",
        POST + b"Transfer-Encoding: chunked\r\n\r\n1;extension=",
    ],
)
def test_a_client_that_sends_a_huge_head_gets_to_read_its_431(start):
    with echoing() as connect:
        assert_refused(connect(start + b"a" * 2**24), 431, "limit of 65536 bytes")


def test_the_limit_is_for_each_head_and_not_for_bodies():
    head = POST + b"Content-Length: 5000\r\nX-Long: %s\r\n\r\n"
    fitting = b"a" * (1024 - len(head % b""))
    with echoing(max_header_bytes=1024) as connect:
        client = connect()
        for _ in range(3):
            client.sendall(head % fitting + b"b" * 5000)
            assert reply(client) == (200, b"b" * 5000)
        assert_refused(connect(head % (fitting + b"a")), 431, "1024")


@pytest.mark.parametrize(
    ("data", "status"), [(b"\x16\x03\x01 no HTTP", 400), (b"CONNECT a:1 HTTP/1.1\r\n\r\n", 405)]
)
def test_what_is_no_request_gets_an_error_with_an_id(data, status):
    with echoing() as connect:
        assert f"x-request-id: id-{status}\r\n".encode() in connect(data).recv(1000)


def test_a_head_that_never_ends_is_cut_off_but_an_idle_connection_is_kept():
    with echoing(header_timeout_s=0.5) as connect:
        used, silent, slow = connect(HELLO), connect(), connect(POST)
        assert reply(used) == (200, b"hello")
        assert is_closed(silent) and is_closed(slow)
        time.sleep(0.2)
        used.sendall(HELLO)
        assert reply(used) == (200, b"hello")
        used.sendall(POST)
        assert is_closed(used)


def test_the_idle_time_is_a_setting_and_is_over_90_seconds_by_default():
    assert RouterSettings().keep_alive_s > 90
    with echoing(keep_alive_s=0.1) as connect:
        client = connect(HELLO)
        assert reply(client)[0] == 200
        assert is_closed(client)


def test_at_the_limit_the_oldest_idle_connection_makes_way_and_a_busy_one_does_not():
    with echoing(max_connections=3) as connect:
        busy, oldest, newer = connect(HELLO[:-1]), connect(), connect()
        connect.wait_for(busy=1, idle=2)
        time.sleep(_MIN_IDLE_S)
        last = connect(HELLO)
        assert reply(last) == (200, b"hello")
        assert_refused(oldest, 503, "limit of 3 connections")
        assert is_closed(oldest)
        for client in (newer, last):
            client.sendall(HELLO[:-1])
        connect.wait_for(busy=3, idle=0)
        for client in [connect() for _ in range(20)]:  # a burst, none of which may oust another
            client.sendall(HELLO)
            assert_refused(client, 503, "limit of 3 connections")
        assert reply(connect(b"GET /health/live HTTP/1.1\r\n\r\n")) == (200, b"")
        busy.sendall(b"o")
        assert reply(busy) == (200, b"hello")


@pytest.mark.parametrize("sends_at_once", [True, False])
def test_in_a_burst_far_past_the_file_limit_each_is_served_or_gets_the_503(
    monkeypatch, sends_at_once
):
    monkeypatch.setattr(connections, "_max_files", lambda: 256)
    with echoing() as connect:
        clients = [connect(HELLO if sends_at_once else b"") for _ in range(300)]
        if not sends_at_once:
            reply(connect(HELLO))  # so all before it have been accepted
            for client in clients:
                client.sendall(HELLO)
        assert {reply(client)[0] for client in clients} == {200, 503}


def test_nobody_defers_to_a_missing_router_until_its_successor_takes_connections():
    counters, settings = SharedCounters.create(2), RouterSettings()
    table = ConnectionTable(settings, None, counters)
    counters.add(Resource.CONNECTIONS, 1)
    assert table.should_defer
    counters.clear(1)
    assert not table.should_defer
    SharedCounters(counters.descriptor, 1).occupy()
    assert table.should_defer


def test_two_routers_share_the_connections_and_their_limit():
    with echoing(routers=2, max_connections=8) as connect:
        for _ in range(8):
            connect(POST + b"Content-Length: 5\r\n\r\nhe")
        connect.wait_for(busy=8, idle=0)
        assert_refused(connect(HELLO), 503, "limit of 8 connections")


@pytest.mark.parametrize(
    ("own", "other", "has_idle", "defers"),
    [
        (1, 2, False, False),
        (2, 1, True, True),
        (1, 3, False, True),
        (3, 1, True, False),
        (4, 0, False, False),
    ],
)
def test_the_emptier_router_accepts_first_but_at_the_limit_one_that_can_make_room(
    own, other, has_idle, defers
):
    counters = SharedCounters.create(2)
    counters.add(Resource.CONNECTIONS, own)
    SharedCounters(counters.descriptor, 1).add(Resource.CONNECTIONS, other)
    table = ConnectionTable(RouterSettings(max_connections=4), None, counters)
    table._longest_idle = lambda: has_idle
    assert table.should_defer == defers
