"""What an assistant can look up: the user's notes, and the manual."""

import contextlib
import glob
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field, StringConstraints

from cellbus.bus import Message
from cellbus.kernel import CallFailed, Context, Plugin, ReadClock
from cellbus.plugins.contracts import CallTool, Hit, tool

from .._disk import Reuse, tenants_folder
from . import _digest, _index
from ._passages import passages

__all__ = ["memory"]

_MAX_FILES = 2000
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=20_000)]
Limit = Annotated[int, Field(ge=1, le=100)]


class MemorySettings(Message):
    hidden_keys: ClassVar = ("folder", "manual", "workspace")

    folder: Path
    workspace: Path | None = None
    manual: Path | None = None


def memory(folder: str | os.PathLike[str], **settings: Any) -> Plugin:
    """Make the plugin with the memory tools, which keep `memory.db` in this folder.

    With a `workspace` it keeps a section of that folder's MEMORY.md in step. With a `manual`, a
    folder of Markdown pages, it also has `search_manual`.
    """
    plugin = Plugin("memory", settings=MemorySettings)
    plugin.lifespan(_lifespan)
    tool(plugin, effect="read", lazy=True)(memory_recall)
    for function in (memory_store, memory_forget, save_preference, memory_ingest):
        tool(plugin, effect="write", lazy=True)(function)
    if settings.get("manual"):
        tool(plugin, effect="read", lazy=True)(search_manual)
    if settings.get("workspace"):
        settings["workspace"] = Path(settings["workspace"]).resolve()
    return plugin.configure(folder=folder, **settings)


async def _lifespan() -> AsyncIterator[Reuse]:
    with contextlib.closing(Reuse()) as reuse:
        yield reuse


def _path(ctx: Context) -> Path:
    return tenants_folder(ctx.settings.folder, ctx.tags) / "memory.db"


def _change(ctx: Context, new: Hit | None, *, node_id: str = "", origin: str = "") -> list[str]:
    with _index.open_notes(_path(ctx), write=True) as db:
        gone = _index.remove(db, node_id=node_id, origin=origin)
        _index.add(db, [new] if new else [], origin or None)
        if ctx.settings.workspace is not None and "tenant" not in ctx.tags:
            _digest.update(db, ctx.settings.workspace, new, [*gone, node_id])
    return gone


def memory_recall(query: str, ctx: Context, limit: Limit = 8) -> list[Hit]:
    """Search what was remembered, by its words. A blank query gives the newest notes."""
    with _index.open_notes(_path(ctx), write=False, reuse=ctx.state) as db:
        return _index.search(db, query, limit)


async def memory_store(content: Text, ctx: Context) -> dict[str, Any]:
    """Remember one fact for later conversations. Write it so that it makes sense on its own."""
    today = (await ctx.call(ReadClock())).date()
    hit = Hit.of("note", "", content).model_copy(update={"source_ref": f"memory:{today}"})
    gone = await ctx.run_in_thread(lambda: _change(ctx, hit, node_id=hit.node_id))
    return {"stored": True, "was_known": bool(gone), **dict(hit)}


def save_preference(key: Text, value: Text, ctx: Context) -> dict[str, Any]:
    """Remember how the user likes something, such as "units": "metric", in place of the old value."""
    source = f"preference:{' '.join(key.casefold().replace('_', ' ').split())}"
    hit = Hit.of("preference", source, f"{key}: {value}")
    return {"stored": True, "replaced": bool(_change(ctx, hit, origin=source)), **dict(hit)}


def memory_forget(node_id: Text, ctx: Context) -> dict[str, Any]:
    """Delete a note by its node_id or, given an ingested file's path, all of that file."""
    if not (gone := _change(ctx, None, node_id=node_id, origin=f"file:{node_id}")):
        raise CallFailed(f"No note has the id {node_id!r}. Find it with memory_recall.")
    return {"forgotten": len(gone)}


async def memory_ingest(path: str, ctx: Context) -> dict[str, Any]:
    """Make the workspace's text files recallable, in place of their earlier versions.

    Args:
        path: A file, a folder, or a pattern such as "notes/**/*.md".
    """
    names: list[str] = []
    for pattern in (glob.escape(path), f"{glob.escape(path.rstrip('/'))}/**/*", path):
        names = names or await ctx.call(CallTool(name="glob", arguments={"pattern": pattern}))
    if not 0 < len(names) <= _MAX_FILES:
        raise CallFailed(f"{path!r} matches {len(names)} files. It needs from 1 to {_MAX_FILES}.")

    def store(name: str, text: str) -> int:
        hits = list(passages("file", name, text))
        with _index.open_notes(_path(ctx), write=True) as db:
            _index.remove(db, origin=f"file:{name}")
            _index.add(db, hits, f"file:{name}")
        return len(hits)

    count, skipped = 0, []
    for name in names:
        try:
            text = await ctx.call(CallTool(name="read_file", arguments={"path": name}))
        except CallFailed as error:
            skipped.append(str(error))
        else:
            count += await ctx.run_in_thread(lambda: store(name, text))  # noqa: B023
    return {"files": len(names) - len(skipped), "passages": count, "skipped": skipped}


def search_manual(query: str, ctx: Context, limit: Limit = 6) -> list[Hit]:
    """Search the manual of cellbus, the program that you run in."""
    with _index.open_notes(None, write=False) as db:
        for page in sorted(ctx.settings.manual.glob("*.md")):
            _index.add(db, passages("manual", page.name, page.read_text(encoding="utf-8")))
        return _index.search(db, query, limit)
