"""CURVE: encrypted channels that only the holders of a launch's secret key can use."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

import zmq
from zmq.auth.thread import ThreadAuthenticator


@dataclass(frozen=True)
class CurveKeys:
    """One key pair serves both ends of every channel, so each end proves that it has the secret."""

    public: str
    secret: str = field(repr=False)

    @classmethod
    def generate(cls) -> Self:
        return cls(*(key.decode() for key in zmq.curve_keypair()))

    def configure_server(self, socket: "zmq.Socket[bytes]") -> None:
        """Secure a socket before it binds. Without the authenticator, it would admit any key."""
        _authenticator().configure_curve_callback(self.public, self)
        socket.set(zmq.ZAP_DOMAIN, self.public.encode())
        socket.set(zmq.CURVE_SECRETKEY, self.secret.encode())
        socket.set(zmq.CURVE_SERVER, 1)

    def configure_client(self, socket: "zmq.Socket[bytes]") -> None:
        """Secure a socket before it connects."""
        socket.set(zmq.CURVE_SECRETKEY, self.secret.encode())
        socket.set(zmq.CURVE_PUBLICKEY, self.public.encode())
        socket.set(zmq.CURVE_SERVERKEY, self.public.encode())

    def callback(self, _domain: Any, client: bytes) -> bool:
        """Tell the authenticator whether to admit the client with this public key."""
        return client.decode() == self.public


@cache
def _authenticator() -> ThreadAuthenticator:
    authenticator = ThreadAuthenticator(zmq.Context.instance())
    authenticator.start()
    return authenticator
