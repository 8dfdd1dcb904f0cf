"""Checkpoints: after each cell the worker leaves a paused copy of itself, its twin."""

from __future__ import annotations

import _thread
import contextlib
import fcntl
import gc
import io
import os
import random
import signal
import socket
import stat
import threading
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

from . import line, processes


class Awakening(NamedTuple):
    """What a twin gets when it takes over."""

    fds: list[int]
    lost: list[str]


class Checkpoints:
    def __init__(
        self, to_supervisor: socket.socket, own: list[int], options: dict[str, Any]
    ) -> None:
        self._line, self._options = to_supervisor, options
        self._statm, self._fd_folder = own
        self._native_threads = False
        self._signals = set(map(int, signal.valid_signals()))

    def review(self, cell: int, out_of_memory: bool) -> str | None:
        """Return why this cell gets no checkpoint, or None if it does.

        A cell too quick for the supervisor's sampling may have passed a limit, and that state must
        not be saved. So if in doubt this asks, and the supervisor answers or kills.
        """
        _, resident, shared, *_ = os.pread(self._statm, 100, 0).split()
        heap = (int(resident) - int(shared)) * processes.PAGE_BYTES
        if out_of_memory or heap > self._options["max_memory_bytes"] or processes.has_children():
            line.send(self._line, line.OUT_OF_MEMORY if out_of_memory else line.CENSUS)
            self._line.recv(1)
        if not self._options["checkpoint"]:
            return "checkpoints are off"
        if _thread._count() or threading.active_count() > 1:
            obstacle = "a thread was running, whose locks would stay held in a copy"
        elif heap > (limit := self._options["max_checkpoint_bytes"]):
            obstacle = f"the heap was over max_checkpoint_bytes ({limit})"
        else:
            return None
        self._give_up(cell)
        return obstacle

    def _give_up(self, cell: int) -> None:
        """Drop the older twin too. To go back to it would silently undo the cells since."""
        line.send(self._line, line.TWIN, cell)

    def take(self, cell: int, close: Collection[int], keep: Collection[int]) -> Awakening | None:
        """Return None in the worker, once the supervisor has the twin. The twin returns if woken."""
        ours = {0, 1, 2, self._statm, self._fd_folder, self._line.fileno(), *close, *keep}
        others = [fd for fd in map(int, os.listdir(self._fd_folder)) if fd not in ours]
        offsets, channels = _survey(others)
        lost = ["The processes that it had started are gone."] if processes.has_children() else []
        if channels:
            lost.append(f"Its {len(channels)} open pipes and sockets no longer lead anywhere.")
        chance = random.getstate()
        # No handler may run in a copy, nor see the end of the child in between.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        try:
            wake = self._fork_twin(cell)
            if wake is None:
                return None
            for fd in (*close, self._statm, self._fd_folder):
                os.close(fd)
            _detach(offsets, channels)
            with wake:
                fds = socket.recv_fds(wake, 1, 4)[1]
            if not fds:
                os._exit(0)
            os.setsid()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        random.setstate(chance)
        for fd in fds:
            os.set_inheritable(fd, False)
        self._statm, self._fd_folder = fds[2:]
        if self._native_threads:
            lost.append("A library's native threads are gone, and it may hang if it needs them.")
        return Awakening(fds[:2], lost)

    def _fork_twin(self, cell: int) -> socket.socket | None:
        """Fork twice, so that the twin is the supervisor's child and a cell's `os.wait` ignores it."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That of forking beside idle native threads.
                parent, between = os.getpid(), os.fork()
        except OSError:
            self._give_up(cell)
            return None
        if between:
            failed = False
            with contextlib.suppress(ChildProcessError):
                failed = bool(os.waitpid(between, 0)[1])
            if failed:
                self._give_up(cell)
            return None
        try:
            # Pools that survive a fork, such as OpenBLAS's, have stopped their threads by now.
            self._native_threads = os.stat(f"/proc/{parent}/task").st_nlink > 3
            os.setsid()  # Out of reach of a kill of the worker's group.
            theirs, wake = socket.socketpair()
            twin = os.fork()
            if not twin:
                theirs.close()
                return wake
            line.send(self._line, line.TWIN, cell, twin, theirs.fileno())
        except BaseException:
            os._exit(1)
        os._exit(0)


def _survey(fds: list[int]) -> tuple[dict[int, int], list[int]]:
    """Return the offsets of open files, and the pipes and sockets."""
    files, channels = [], []
    for fd in fds:
        with contextlib.suppress(OSError):
            mode = os.fstat(fd).st_mode
            if stat.S_ISREG(mode) and not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH:
                files.append(fd)
            elif stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
                channels.append(fd)
    if written := {fd for fd in files if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE}:
        _flush(written)
    return {fd: os.lseek(fd, 0, os.SEEK_CUR) for fd in files}, channels


def _flush(fds: set[int]) -> None:
    """Text that was still buffered would be written twice: by the worker, and by its twin."""
    kinds = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}
    for stream in [each for each in gc.get_objects() if type(each) in kinds]:
        with contextlib.suppress(Exception):
            if stream.fileno() in fds:
                stream.flush()


def _detach(offsets: dict[int, int], channels: list[int]) -> None:
    """Stop sharing with the worker: its files' offsets and locks, and pipes that must see an end."""
    for fd, offset in offsets.items():
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            _replace(fd, os.open(f"/proc/self/fd/{fd}", flags))
            os.lseek(fd, offset, os.SEEK_SET)
    for fd in channels:
        _replace(fd, os.open(os.devnull, os.O_RDWR))


def _replace(fd: int, new: int) -> None:
    os.dup2(new, fd, os.get_inheritable(fd))
    os.close(new)
