"""Typed, versioned msgpack messages. Each is a dataclass or a struct, and is never pickled."""

from dataclasses import dataclass
from typing import Any

import msgspec


@dataclass(frozen=True)
class Unreadable:
    """This marker is delivered in place of a message that cannot be decoded."""

    reason: str


class Codec:
    """A codec encodes each message of one protocol as [version, class name, fields]."""

    def __init__(self, version: int, *types: type) -> None:
        self._version = version
        self._encoder = msgspec.msgpack.Encoder()
        self._envelope = msgspec.msgpack.Decoder(tuple[int, str, msgspec.Raw])
        self._decoders: dict[str, msgspec.msgpack.Decoder[Any]] = {
            kind.__name__: msgspec.msgpack.Decoder(kind) for kind in types
        }

    def encode(self, message: object) -> bytes:
        name = type(message).__name__
        if name not in self._decoders:
            raise TypeError(f"{name} is not a message of this protocol")
        return self._encoder.encode((self._version, name, message))

    def decode(self, data: bytes) -> object:
        try:
            version, name, fields = self._envelope.decode(data)
            if version != self._version:
                return Unreadable(f"protocol version {version} instead of {self._version}")
            if name not in self._decoders:
                return Unreadable(f"an unknown message {name!r}")
            return self._decoders[name].decode(fields)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            return Unreadable(f"a malformed message ({error})")
