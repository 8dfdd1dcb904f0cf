"""A session in one file: its folder as a tar archive, two pickles, and a footer that checks them.

Only workers ever read or write one.
"""

from __future__ import annotations

import contextlib
import errno
import importlib
import mmap
import os
import pickle
import random
import re
import stat
import struct
import sys
import tarfile
import zlib
from typing import Any, BinaryIO, NamedTuple

from . import pickling, trial
from .source import Sources, listed

# The format's name and version, Python's version, where the pickles start, and a CRC of the rest.
_FOOTER = struct.Struct("<8sBBQI")
_FORMAT = b"cbsave01"
_FIXED_VARIABLES = ("PATH", "HOME", "TMPDIR")  # These describe the worker, not the session.
_MAX_REASONS = 50
_ENTRY_BYTES = 2048  # A file's headers and padding in the archive.


class Unusable(Exception):
    """Its text says why."""


class _TooLarge(Exception):
    pass


class Losses(NamedTuple):
    notes: list[str]
    variables: list[str]


class _Writer:
    def __init__(self, file: BinaryIO, max_bytes: int) -> None:
        self._file, self.max_bytes = file, max_bytes
        self.size = self.crc = 0

    def write(self, data: Any) -> int:
        raw = pickle.PickleBuffer(data).raw()
        if self.size + raw.nbytes > self.max_bytes:
            raise _TooLarge
        self.size, self.crc = self.size + raw.nbytes, zlib.crc32(raw, self.crc)
        return self._file.write(raw)

    def tell(self) -> int:
        return self.size

    def go_back(self, size: int, crc: int) -> None:
        self._file.seek(size)
        self._file.truncate()
        self.size, self.crc = size, crc


def save(
    file: BinaryIO,
    variables: dict[str, Any],
    sources: Sources,
    folder: str,
    order: dict[str, Any],
    at_start: tuple[list[str], dict[str, str]],
) -> Losses:
    """What doesn't fit is left out, the largest first. Files may take half of the room.

    `at_start` is the worker's `sys.path` and `os.environ` before any cell. Those are not the
    session's: the worker that loads it has its own, and may be granted other variables.
    """
    max_bytes, too_large = order["max_bytes"], f"over {order['limit']} ({order['max_bytes']})"
    writer = _Writer(file, max_bytes)
    left_out = _archive(writer, folder, max_bytes // 2) if order["files"] else []
    start = writer.size
    errors: dict[str, str] = {}
    if order.get("in_a_twin"):
        errors = trial.fatal_ones(
            [*variables], lambda name: pickling.measure({name: variables[name]})
        )
    try:
        pickle.dump(_surroundings(sources, folder, *at_start), writer)
        errors |= _dump(writer, {k: v for k, v in variables.items() if k not in errors}, too_large)
    except _TooLarge:
        raise Unusable(f"it is {too_large}") from None
    file.write(_FOOTER.pack(_FORMAT, *sys.version_info[:2], start, writer.crc))
    notes = _explained("saved", errors)
    if left_out:
        notes.append(
            f"These files are gone, since with them it is {too_large}: {listed(left_out)}."
        )
    return Losses(notes, list(errors))


def _dump(writer: _Writer, variables: dict[str, Any], too_large: str) -> dict[str, str]:
    mark = writer.size, writer.crc
    try:
        pickling.dump(variables, writer)
        return {}
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
            raise  # The disk is at fault, and no variable.
    except BaseException:
        pass
    sizes, errors = pickling.measure(variables)
    kept = sorted(sizes, key=sizes.__getitem__)
    while True:
        writer.go_back(*mark)
        try:
            pickling.dump({name: variables[name] for name in kept}, writer)
            return errors
        except _TooLarge:
            if not kept:
                raise
            errors[kept.pop()] = too_large


def _archive(writer: Any, folder: str, room: int) -> list[str]:
    """Return the paths of the files that there was no room for."""
    folders, files, left_out = [], [], []
    for above, subfolders, names in os.walk(folder):
        for path in (os.path.join(above, name) for name in (*subfolders, *names)):
            with contextlib.suppress(OSError):
                info = os.lstat(path)
                if stat.S_ISDIR(info.st_mode):
                    folders.append((0, path))
                elif stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
                    files.append((info.st_size, path))
    with tarfile.TarFile(fileobj=writer, mode="w", copybufsize=1 << 20) as archive:
        for size, path in (*folders, *sorted(files)):
            name = os.path.relpath(path, folder)
            if writer.size + size + _ENTRY_BYTES > room or not (
                os.path.islink(path) or os.access(path, os.R_OK)
            ):
                left_out.append(name)
            else:
                archive.add(path, name, recursive=False)
    return left_out


def _surroundings(
    sources: Sources, folder: str, path: list[str], environ: dict[str, str]
) -> dict[str, Any]:
    """What cells commonly change beside their variables."""
    imports = (line for lines in sources.export().values() for line in lines if "import " in line)
    named = set(re.findall(r"[\w.]+", " ".join(imports)))
    numpy = sys.modules.get("numpy.random")
    return {
        "sources": sources.export(),
        "folder": folder,
        "cwd": os.getcwd() if os.stat(".").st_nlink else folder,  # It may have been removed.
        "path": [each for each in sys.path if each not in path],
        "environ": {
            k: v for k, v in os.environ.items() - environ.items() if k not in _FIXED_VARIABLES
        },
        # After `import a.b` the variable is `a`, and importing that again may not bring `a.b`.
        "modules": [name for name in list(sys.modules) if "." in name and name in named],
        "random": random.getstate(),
        "numpy": numpy and pickle.dumps(numpy.get_state()),
    }


def load(file: BinaryIO, sources: Sources, folder: str) -> Losses:
    start = _check(file)
    if start:
        file.seek(0)
        with tarfile.TarFile(fileobj=file, copybufsize=1 << 20) as archive:
            archive.extraction_filter = lambda member, path: member  # It is the session's own.
            archive.extractall(folder)
    file.seek(start)
    was = pickle.load(file)
    _restore(was, sources, folder)
    errors = pickling.load(file)
    notes = [
        *_explained("loaded", errors),
        "Modules were imported again, so what was set or kept inside them is gone.",
    ]
    if was["folder"] != folder:
        notes.append("The scratch folder has a new path, so a full path into it is stale.")
    return Losses(notes, list(errors))


def _check(file: BinaryIO) -> int:
    """Return where the pickles start."""
    size = os.fstat(file.fileno()).st_size - _FOOTER.size
    if size <= 0:
        raise Unusable("the save is damaged")
    name, major, minor, start, crc = _FOOTER.unpack(os.pread(file.fileno(), _FOOTER.size, size))
    with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as whole:
        if name != _FORMAT or start > size or zlib.crc32(whole) != crc:
            raise Unusable("the save is damaged")
    if (major, minor) != sys.version_info[:2]:
        raise Unusable(f"the save was made by Python {major}.{minor}")
    return int(start)


def _restore(was: dict[str, Any], sources: Sources, folder: str) -> None:
    def moved(path: Any) -> Any:
        return path.replace(was["folder"], folder, 1) if isinstance(path, str) else path

    sources.adopt(was["sources"])
    os.environ.update(was["environ"])
    added = [path for path in map(moved, was["path"]) if path not in sys.path]
    # Those of an earlier environment can't be read any more.
    sys.path[:0] = [path for path in added if not str(path).endswith("-packages")]
    with contextlib.suppress(OSError):
        os.chdir(moved(was["cwd"]))
    for name in was["modules"]:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    random.setstate(was["random"])
    if was["numpy"]:
        with contextlib.suppress(Exception):
            importlib.import_module("numpy.random").set_state(pickle.loads(was["numpy"]))


def _explained(verb: str, errors: dict[str, str]) -> list[str]:
    names = sorted(errors)
    notes = [
        f"The variable {listed([name], 200)} is gone, since it can't be {verb} "
        f"({listed([errors[name]], 200)})."
        for name in names[:_MAX_REASONS]
    ]
    rest = names[_MAX_REASONS:]
    return [*notes, f"So are {listed(rest)}."] if rest else notes
