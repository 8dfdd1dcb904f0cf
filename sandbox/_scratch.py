"""Taking files out of a scratch folder, whose contents a cell controls. All of this blocks."""

import contextlib
import errno
import os
import stat
from pathlib import Path
from typing import BinaryIO


def _open(scratch: Path, name: str) -> BinaryIO:
    """Open a regular file below `scratch`, through no link, even if the cell is changing them."""
    parts = name.split("/")
    if "\0" in name or {"", ".", ".."}.intersection(parts):
        raise OSError(errno.EINVAL, "It is not a path within the scratch folder")
    with contextlib.ExitStack() as opened:
        fd = None
        for part in (str(scratch), *parts):
            fd = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=fd)
            opened.callback(os.close, fd)
        assert fd is not None
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise OSError(errno.EINVAL, "It is not a regular file")
        return os.fdopen(os.dup(fd), "rb")


def read(scratch: Path, name: str, offset: int, size: int) -> bytes:
    with _open(scratch, name) as file:
        file.seek(offset)
        return file.read(size)
