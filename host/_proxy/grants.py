"""What an isolated plugin may do. Configuration reads this without loading any proxy."""

from pathlib import Path

from cellbus.bus import Message


class Grants(Message):
    hear: tuple[str, ...] = ()
    publish: tuple[str, ...] = ()
    call: tuple[str, ...] = ()
    handle: tuple[str, ...] = ()
    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()
    net: bool = False
    env: tuple[str, ...] = ()
