"""Taking files out of a scratch folder, whose contents a cell controls. All of this blocks."""

import contextlib
import errno
import os
import shutil
import stat
from pathlib import Path
from typing import BinaryIO


def open_file(scratch: Path, name: str) -> BinaryIO:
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


def read(scratch: Path, name: str, limit: int) -> bytes:
    with open_file(scratch, name) as file:
        if len(data := file.read(limit + 1)) > limit:
            raise OSError(errno.EFBIG, f"It is over max_value_bytes ({limit})")
    return data


def keep(scratch: Path, name: str, folder: Path) -> str | None:
    """Copy a file into `folder`, and return where it is now; or None if it is no longer there."""
    try:
        source = open_file(scratch, name)
    except OSError:
        return None
    with source:
        target = folder.absolute() / name
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as copy:
            shutil.copyfileobj(source, copy)
    return str(target)
