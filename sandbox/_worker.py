"""The host's handle on one worker process."""

import contextlib
import signal
import socket

import anyio

from ._child import wire
from ._frames import Ask, Done, Frames, Ready, validate


class Worker:
    def __init__(self, link: Frames, outputs: list[int], max_frame_bytes: int) -> None:
        """Have the supervisor at the end of `link` start one."""
        self.exit_code: int | None = None
        self.gone = anyio.Event()  # Set once it and all that it started have been reaped.
        self._link = link
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as unless_sent:
            ours, fds = [], []
            for _ in ("frames", "interrupts"):
                near, far = socket.socketpair()
                ours.append(unless_sent.enter_context(near))
                fds.append(theirs.enter_context(far).fileno())
            socket.send_fds(link.socket, [wire.START], [*fds, *outputs])
            unless_sent.pop_all()
        self.frames, self._interrupts = Frames(ours[0], max_frame_bytes), ours[1]
        self._interrupts.setblocking(False)

    async def receive(self) -> Ready | Ask | Done | None:
        frame = await self.frames.receive()
        return None if frame is None else validate(frame)

    def interrupt(self, cell: int) -> None:
        with contextlib.suppress(OSError):
            self._interrupts.send(cell.to_bytes(4))

    def kill(self) -> None:
        if not self.gone.is_set():
            with contextlib.suppress(OSError):
                self._link.socket.send(wire.KILL)

    @property
    def cause_of_death(self) -> str:
        if self.exit_code is None:
            return "lost its supervisor"
        if self.exit_code >= 0:
            return f"exited with status {self.exit_code}"
        return f"was ended by signal {-self.exit_code} ({signal.strsignal(-self.exit_code)})"

    def close(self) -> None:
        self.frames.close()
        self._interrupts.close()
