"""A warm process that forks one supervisor for each session, and runs no cell itself."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import signal
import socket
import time
from typing import Any

from . import processes, scratch, wire
from .supervisor import Supervisor

_FAREWELL_S = 1.0


def main(control_fd: int) -> None:
    control = socket.socket(fileno=control_fd)
    control.set_inheritable(False)
    host = processes.watch_process(os.getppid())
    try:
        options = wire.Unpacker().read(control)
    except EOFError:
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The host may have ignored it.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    processes.adopt_orphans()
    scratch.clear_abandoned(options["temp"])
    root, lock = scratch.make_root(options["temp"])
    try:
        gc.freeze()  # Collections in a worker then leave these pages shared.
        with contextlib.suppress(ConnectionError):
            control.sendall(wire.pack({}))
            os.dup2(1, 2)  # The host reads stderr only to explain a failure to start.
            _serve(control, host, options, root, lock)
    finally:
        processes.sweep()
        scratch.remove(root)
    os._exit(0)


def _serve(
    control: socket.socket, host: list[int], options: dict[str, Any], root: str, lock: int
) -> None:
    waiter = processes.Waiter()
    supervisors: set[int] = set()
    while True:
        ready = waiter.wait([control.fileno(), *host])
        for pid, exit_code in list(processes.reap()):
            supervisors.discard(pid)
            if exit_code:  # It had no chance to clean up, and its session's processes are ours now.
                processes.sweep(spare=supervisors)
                scratch.remove(os.path.join(root, str(pid)))
        if not ready:
            continue
        links = socket.recv_fds(control, 1, 1)[1] if [*ready] == [control.fileno()] else []
        if not links:
            break
        job = functools.partial(_supervise, links[0], host, options, root)
        with contextlib.suppress(OSError):  # The host sees the link close.
            supervisors.add(processes.fork(job, keep=[*links, *host, lock]))
        os.close(links[0])
    give_up = time.monotonic() + _FAREWELL_S
    while supervisors and (left_s := give_up - time.monotonic()) > 0:
        waiter.wait([], left_s)
        supervisors.difference_update(pid for pid, _ in processes.reap())


def _supervise(link: int, host: list[int], options: dict[str, Any], root: str) -> None:
    folder = os.path.join(root, str(os.getpid()))
    Supervisor(socket.socket(fileno=link), host, options, folder).run()
