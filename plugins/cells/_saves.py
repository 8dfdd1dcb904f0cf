"""Keeping a closed session with its run, beside the journal. Only workers look inside a save."""

import hashlib
import os
from pathlib import Path

import anyio
import anyio.to_thread

from cellbus.sandbox import SandboxError, Setback

from ._seats import AnySession, Seat, cause


async def save(seat: Seat, session: AnySession, reason: str, max_bytes: int) -> Setback:
    """Return what the seat's next cell must be told. A failure leaves no half of a save."""
    try:
        if (folder := await anyio.to_thread.run_sync(seat.run.files.own_folder)) is None:
            return gone(reason)
        path = _path(seat, folder)
        draft = anyio.Path(path.with_suffix(f".{os.urandom(4).hex()}"))
        try:
            async with await draft.open("xb") as file:
                setback = await session.save(file.wrapped, max_bytes)
            await draft.replace(path)
        except BaseException:
            with anyio.CancelScope(shield=True):
                await draft.unlink(missing_ok=True)
                await anyio.Path(path).unlink(missing_ok=True)  # It is older than the session.
            raise
    except (SandboxError, OSError) as error:
        return gone(f"{reason} It could not be saved: {cause(error)}.")
    seat.save = path
    return Setback(setback.after_cell, (f"{reason} It is back from its save.",)).then(setback)


async def load(seat: Seat, session: AnySession) -> bool:
    """Return whether that worked. Either way, `seat.setback` then says what is lost."""
    assert seat.save is not None and seat.setback is not None
    try:
        async with await anyio.open_file(seat.save, "rb") as file:
            loaded = await session.load(file.wrapped, seat.setback.after_cell or 0)
    except (SandboxError, OSError) as error:
        seat.setback = gone(
            f"The session was closed, and its save can't be loaded: {cause(error)}."
        )
        return False
    seat.setback = seat.setback.then(loaded)
    return True


async def delete(seat: Seat) -> None:
    if seat.save is not None:
        path, seat.save = seat.save, None
        await anyio.Path(path).unlink(missing_ok=True)


def gone(reason: str) -> Setback:
    return Setback(None, (f"{reason} All variables are gone.",))


def _path(seat: Seat, folder: Path) -> Path:
    key = hashlib.sha256(seat.name.encode(errors="surrogatepass")).hexdigest()[:32]
    return folder / f"session-{key}.save"
