"""The frame format, on every socket: four bytes of length, big-endian, then one JSON object."""

from __future__ import annotations

import json
import socket
from typing import Any

# The host's one-byte commands to a supervisor. End of file closes the session.
START = b"s"  # With the worker's ends of: frames, interrupts, stdout, stderr.
KILL = b"k"

_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def pack(frame: dict[str, Any]) -> bytes:
    body = _dumps(frame).encode()
    return len(body).to_bytes(4, "big") + body


class Unpacker:
    """Splits a stream into frames, without I/O. A bad one raises `ValueError`."""

    def __init__(self, max_bytes: int = 1 << 32) -> None:
        self._buffer, self._max_bytes = bytearray(), max_bytes

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def take(self) -> Any:
        """The next frame, or None until all of it is here."""
        buffer = self._buffer
        if len(buffer) < 4:
            return None
        end = 4 + int.from_bytes(buffer[:4], "big")
        if end - 4 > self._max_bytes:
            raise ValueError(f"a frame of {end - 4} bytes is over the limit of {self._max_bytes}")
        if len(buffer) < end:
            return None
        text = buffer[4:end].decode()
        del buffer[:end]
        try:
            frame = json.loads(text)
        except RecursionError:
            raise ValueError("a frame is nested too deeply") from None
        if type(frame) is not dict:
            raise ValueError("a frame is not an object")
        return frame

    def read(self, source: socket.socket) -> Any:
        """Block until the next frame. Raise `EOFError` if the other end has closed."""
        while (frame := self.take()) is None:
            data = source.recv(1 << 16)
            if not data:
                raise EOFError
            self.feed(data)
        return frame
