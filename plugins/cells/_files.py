"""Fetching what a cell wrote, from a session on this machine or another."""

import errno
from pathlib import Path

import anyio

from ._sessions import AnySession

_PART_BYTES = 4 << 20


async def read(session: AnySession, name: str, limit: int) -> bytes:
    data = bytearray()
    while len(data) <= limit:
        data += (part := await session.read(name, len(data), _PART_BYTES))
        if len(part) < _PART_BYTES and len(data) <= limit:
            return bytes(data)
    raise OSError(errno.EFBIG, f"It is over max_value_bytes ({limit})")


async def keep(session: AnySession, name: str, folder: Path) -> str | None:
    """Copy a file into `folder`, and return where it is now; or None if it is no longer there."""
    try:
        part = await session.read(name, 0, _PART_BYTES)
    except OSError:
        return None
    target = await anyio.Path(folder, name).absolute()
    if ".." in Path(name).parts or Path(name).is_absolute():  # Only a remote worker's word so far.
        return None
    await target.parent.mkdir(parents=True, exist_ok=True)
    async with await target.open("wb") as copy:
        while await copy.write(part) == _PART_BYTES:
            part = await session.read(name, await copy.tell(), _PART_BYTES)
    return str(target)
