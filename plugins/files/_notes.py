"""The workspace's own part of an agent's prompt: plain files that people edit."""

import logging

from cellbus.kernel import CallError, Context
from cellbus.plugins.contracts import ReadPromptSection

from ._tools import read_text

NOTES = {"soul": "SOUL.md", "role": "ROLE.md", "profile": "PROFILE.md", "memory": "MEMORY.md"}
_PERSONAL = ("profile", "memory")
_MAX_CHARS = 40_000


async def read_note(request: ReadPromptSection, ctx: Context) -> str:
    name, is_personal = NOTES[request.name], request.name in _PERSONAL

    def read() -> str:
        return read_text(ctx.settings, name) if (ctx.settings.workspace / name).exists() else ""

    if is_personal and "tenant" in ctx.tags:  # These files are the workspace owner's.
        return ""
    try:
        text = (await ctx.run_in_thread(read)).strip()
    except CallError as error:
        logging.getLogger("cellbus").warning("%s It is left out of the prompt.", error)
        return ""
    if len(text) > _MAX_CHARS:
        text = f"{text[:_MAX_CHARS]}\n[cut: read {name} for the rest]"
    return f"## {name}\n{text}" if text and is_personal else text


async def describe_workspace(request: ReadPromptSection, ctx: Context) -> str:
    return f"## Workspace\n{ctx.settings.workspace}. Paths are relative to it."
