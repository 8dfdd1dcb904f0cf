"""One session's parent process. It runs no cell, so it can always kill one."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from typing import Any

from . import processes, scratch, wire, worker


class Supervisor:
    def __init__(
        self, link: socket.socket, host: list[int], options: dict[str, Any], folder: str
    ) -> None:
        self._link, self._host, self._options, self._folder = link, host, options, folder
        self._worker: int | None = None

    def run(self) -> None:
        processes.adopt_orphans()
        os.mkdir(self._folder, 0o700)
        try:
            with contextlib.suppress(ConnectionError):
                self._serve()
        finally:
            self._kill_worker()
            processes.sweep()
            scratch.remove(self._folder)

    def _serve(self) -> None:
        waiter = processes.Waiter()
        while True:
            ready = waiter.wait([self._link.fileno(), *self._host])
            if any(fd in ready for fd in self._host):
                return
            for pid, exit_code in processes.reap():
                if pid == self._worker:
                    self._bury(exit_code)
            if self._link.fileno() in ready:
                command, fds, _, _ = socket.recv_fds(self._link, 1, 4)
                if command == wire.START:
                    self._start(fds)
                elif command != wire.KILL:
                    return
                elif self._worker is not None:
                    self._kill_worker()

    def _start(self, fds: list[int]) -> None:
        self._worker = processes.fork(lambda: worker.main(fds, self._options, self._folder), fds)
        for fd in fds:
            os.close(fd)

    def _kill_worker(self) -> None:
        if self._worker is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._worker, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._worker, signal.SIGKILL)

    def _bury(self, exit_code: int) -> None:
        """Kill all that the worker left, and only then tell the host that it is gone."""
        if not processes.LINUX:  # Elsewhere its process group is all that can be found.
            self._kill_worker()
        self._worker = None
        processes.sweep()
        self._link.sendall(wire.pack({"exit_code": exit_code}))
