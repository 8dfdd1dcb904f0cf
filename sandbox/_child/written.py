"""Which files a cell wrote in its scratch folder."""

from __future__ import annotations

import contextlib
import os
import time

from .source import printable

_MAX_ENTRIES = 1000


class Written:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._handle = os.open(folder, os.O_RDONLY)  # Each open is a round trip to the broker.
        self._empty_at: int | None = None
        self._known: dict[str, tuple[int, int]] = {}

    def since_last_asked(self) -> dict[str, int]:
        """Sizes by path. Hidden names are left out, since libraries keep their caches there."""
        if not self._known and self._is_still_empty():
            return {}
        found: dict[str, tuple[int, int]] = {}
        folders, seen = [self._folder], 0
        while folders and seen < _MAX_ENTRIES:
            with contextlib.suppress(OSError), os.scandir(folders.pop(0)) as entries:
                for entry in entries:
                    if (seen := seen + 1) > _MAX_ENTRIES:
                        break
                    if entry.name.startswith(".") or entry.name == "__pycache__":
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    elif entry.is_file(follow_symlinks=False):
                        info = entry.stat(follow_symlinks=False)
                        found[entry.path] = (info.st_size, info.st_ctime_ns)
        known, self._known = self._known, found
        start = len(self._folder) + 1
        return {printable(k[start:]): v[0] for k, v in found.items() if known.get(k) != v}

    def _is_still_empty(self) -> bool:
        try:
            changed = os.stat(self._handle).st_ctime_ns
            if changed != self._empty_at:
                if os.listdir(self._handle):
                    return False
                # A change within the same tick of the file system's clock wouldn't show.
                self._empty_at = changed if time.time_ns() - changed > 50_000_000 else None
        except OSError:
            pass
        return True
