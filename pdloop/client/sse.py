"""Parsing server-sent events."""

import json

DONE = b"[DONE]"  # the data of the event that ends an OpenAI stream


class SseParser:
    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, received: bytes) -> list[bytes]:
        """Return the data of each event that these bytes complete."""
        *lines, self._unfinished = (self._unfinished + received).split(b"\n")
        events = []
        for field, _, value in (line.partition(b":") for line in lines):
            if field == b"data" and value.strip():
                events.append(value.strip())
            elif field == b"error":  # Older versions of llama.cpp send errors in their own field.
                is_json = value.lstrip().startswith(b"{")
                error = value if is_json else json.dumps(value.decode(errors="replace")).encode()
                events.append(b'{"error": %s}' % error)
        return events
