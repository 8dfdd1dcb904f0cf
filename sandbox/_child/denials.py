"""Telling, from a cell's exception, which limit it met or which grant it lacked."""

from __future__ import annotations

import errno
import os
import socket
import traceback
from collections.abc import Iterator
from typing import Any

_LIMITS = {errno.EMFILE: "max_open_files", errno.EFBIG: "max_file_bytes"}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(20):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def limit(error: BaseException) -> str | None:
    for each in _chain(error):
        if isinstance(each, MemoryError):
            return "max_memory_bytes"
        if isinstance(each, OSError) and each.errno in _LIMITS:
            return _LIMITS[each.errno]
    return None


def hint(error: BaseException, options: dict[str, Any]) -> str | None:
    for each in _chain(error):
        frames = [frame for frame, _ in traceback.walk_tb(each.__traceback__)]
        module = frames[-1].f_globals.get("__name__") if frames else None
        if isinstance(each, KeyError) and module == "os" and each.args:
            return f"Cells get none of the host's environment. Pass --allow-env {each.args[0]}."
        if options["unconfined"]:
            continue
        if isinstance(each, socket.gaierror) or (
            isinstance(each, PermissionError) and module == "socket"
        ):
            if options["net"]:
                return None if isinstance(each, socket.gaierror) else _OTHERS
            return "Cells have no network. To allow it, pass --allow-net."
        if isinstance(each, PermissionError):
            named = each.filename2 or each.filename
            return (
                _for_path(os.path.abspath(os.fsdecode(named)))
                if isinstance(named, (str, bytes, os.PathLike))
                else _OTHERS
            )
        if "unable to open database file" in map(str, each.args[:1]):
            return "If the file is outside the scratch folder, pass --allow-read or --allow-write."
    return None


_OTHERS = "Cells can't reach other processes or the system's settings, unless run --unconfined."


def _for_path(path: str) -> str:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except PermissionError:
        return (
            f"Cells are confined. Pass --allow-read {path} or, to change it, --allow-write {path}."
        )
    except OSError:
        path = os.path.dirname(path)
    return f"Cells write only their scratch folder. To allow this, pass --allow-write {path}."
