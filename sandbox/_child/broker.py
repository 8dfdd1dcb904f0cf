"""The supervisor's answers to system calls that neither Landlock nor a static filter can judge."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import struct
from collections.abc import Sequence

from . import processes
from .linux import Linux
from .seccomp import BROKERED

_RECEIVE, _SEND, _STILL_WAITING = 0xC0502100, 0xC0182101, 0x40082102
_GO_AHEAD = 1
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100


def _int(word: int) -> int:
    return (word + (1 << 31) & 0xFFFFFFFF) - (1 << 31)


def is_within(path: str, folders: Sequence[str]) -> bool:
    return any(os.path.commonpath([path, folder]) == folder for folder in folders)


class Broker:
    def __init__(self, linux: Linux, listener: int, writable: Sequence[str]) -> None:
        self._listener, self._linux, self._writable = listener, linux, writable
        self._names = {number: name for name, number in linux.numbers.items()}

    def fileno(self) -> int:
        return self._listener

    def answer_one(self) -> None:
        request = bytearray(80)
        with contextlib.suppress(OSError):  # The caller died, or was interrupted.
            fcntl.ioctl(self._listener, _RECEIVE, request)
            ticket, pid, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", request)
            name, error, flags = self._names[number], 0, 0
            try:
                if name in BROKERED:
                    self._change_file(ticket, pid, name, arguments)
                else:
                    _check_signal(_int(arguments[2 if name == "fcntl" else 0]))
                    flags = _GO_AHEAD  # Safe, since its target is in a register and can't change.
            except OSError as refusal:
                error = -(refusal.errno or errno.EPERM)
            except (ValueError, OverflowError, struct.error):
                error = -errno.EFAULT
            fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", ticket, 0, error, flags))

    def _change_file(self, ticket: int, pid: int, name: str, arguments: list[int]) -> None:
        """Set a mode or times on the caller's behalf, on the very file that was checked."""
        folder, address, value, flags = {
            "chmod": (_AT_FDCWD, arguments[0], arguments[1], 0),
            "fchmod": (arguments[0], 0, arguments[1], 0),
            "fchmodat": (*arguments[:3], 0),
            "utimensat": tuple(arguments[:4]),
        }[name]
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            raw = os.pread(memory.fileno(), 4096, address).partition(b"\0")[0] if address else b""
            times = os.pread(memory.fileno(), 32, value) if name == "utimensat" and value else None
        start = (
            f"/proc/{pid}/cwd" if _int(folder) == _AT_FDCWD else f"/proc/{pid}/fd/{_int(folder)}"
        )
        path = os.path.join(start, os.fsdecode(raw)) if raw else start
        if path.startswith("/proc/self/"):
            path = path.replace("self", str(pid), 1)
        fd = os.open(
            path, os.O_PATH | (os.O_NOFOLLOW if raw and flags & _AT_SYMLINK_NOFOLLOW else 0)
        )
        try:
            fcntl.ioctl(self._listener, _STILL_WAITING, struct.pack("Q", ticket))
            pinned = f"/proc/self/fd/{fd}"
            if not is_within(os.path.join("/", os.readlink(pinned)), self._writable):
                raise OSError(errno.EACCES, "outside what the cell may write")
            if name == "utimensat":
                pointer = 0 if times is None else times.ljust(32, b"\xff")
                self._linux.call(name, _AT_FDCWD, pinned.encode(), pointer, 0)
            else:
                os.chmod(pinned, value & 0o1777)  # Never set-user-id, which would outlive the cell.
        finally:
            os.close(fd)


def _check_signal(target: int) -> None:
    """Allow the caller's own group, and processes and groups in this session."""
    if target == 0:
        return
    if target != -1:
        with contextlib.suppress(FileNotFoundError):
            status = processes.status(abs(target))
            if int(status["Tgid"]) in processes.descendants(os.getpid()):
                return
            raise OSError(errno.EPERM, "outside the session")
    raise OSError(errno.EPERM if target == -1 else errno.ESRCH, "no such process in the session")
