"""A session's stdout and stderr: two pipes, shared by the worker and all that it starts."""

import codecs
import contextlib
import fcntl
import os
import select
import sys
import termios
from typing import Literal

import anyio

Stream = Literal["stdout", "stderr"]


class Pipes:
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}
        self.write_ends: list[int] = []  # For the supervisor, which keeps them for each worker.
        self._decoders: dict[int, codecs.IncrementalDecoder] = {}
        self._poll = select.poll()
        try:
            for stream in ("stdout", "stderr"):
                ours, theirs = os.pipe()
                os.set_blocking(ours, False)
                self.streams[ours] = stream
                self.write_ends.append(theirs)
                self._decoders[ours] = codecs.getincrementaldecoder("utf-8")("replace")
                self._poll.register(ours, select.POLLIN)
        except OSError:
            self.close()
            raise

    def ready(self) -> list[int]:
        return [fd for fd, _ in self._poll.poll(0)]

    def read(self, fd: int) -> bytes:
        """All that the pipe holds now, so that a steady writer can't keep its reader for ever."""
        with contextlib.suppress(OSError):
            size = int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)
            return os.read(fd, size)
        return b""

    def decode(self, fd: int, data: bytes) -> str:
        return self._decoders[fd].decode(data)

    def forget_partial_characters(self) -> None:
        for decoder in self._decoders.values():
            decoder.reset()

    def close_write_ends(self) -> None:
        while self.write_ends:
            os.close(self.write_ends.pop())

    def close(self) -> None:
        self.close_write_ends()
        for fd in self.streams:
            self._poll.unregister(fd)
            anyio.notify_closing(fd)
            os.close(fd)
        self.streams = {}
