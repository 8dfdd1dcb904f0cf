"""multiprocessing without /dev/shm, which every session and the host would share."""

from __future__ import annotations

import ctypes
import importlib
import mmap
from typing import Any


def install() -> None:
    """Keep its semaphores in anonymous shared memory, which serves processes that are forked."""
    import multiprocessing.heap

    native: Any = importlib.import_module("_multiprocessing")
    libc = ctypes.CDLL(None)

    class SemLock(native.SemLock):  # type: ignore[misc]
        def __new__(cls, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Any:
            memory = mmap.mmap(-1, mmap.PAGESIZE)
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            if libc.sem_init(ctypes.c_void_p(address), 1, value):
                raise ValueError(f"A semaphore can't have the value {value}.")
            lock = cls._rebuild(address, kind, maxvalue, None)
            lock.memory = memory
            return lock

    native.SemLock = SemLock
    arena: Any = multiprocessing.heap.Arena
    arena._dir_candidates = []
    context: Any = multiprocessing.context
    context._default_context._default_context = multiprocessing.get_context("fork")
