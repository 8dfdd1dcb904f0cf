"""multiprocessing without /dev/shm, which every session and the host would share."""

from __future__ import annotations

import ctypes
import importlib.machinery
import mmap
import sys
from typing import Any


def install() -> None:
    """Keep its semaphores in anonymous shared memory, which serves processes that are forked.

    Its modules are adjusted as they are imported, so a session that doesn't use it pays nothing.
    """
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
    sys.meta_path.insert(0, _Adjuster())


class _Adjuster:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in ("multiprocessing.heap", "multiprocessing.context"):
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_adjust(module: Any) -> None:
            execute(module)
            if name == "multiprocessing.heap":
                module.Arena._dir_candidates = []
            else:
                module._default_context._default_context = module._concrete_contexts["fork"]

        spec.loader.exec_module = execute_and_adjust
        return spec
