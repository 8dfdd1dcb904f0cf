"""Agent Skills. An agent runs one with `run_skill`, and this plugin holds it to its tools."""

import difflib
import itertools
import logging
import os
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import anyio.to_thread
from pydantic import PositiveFloat

from cellbus.bus import Message
from cellbus.kernel import CallFailed, Context, Denied, Plugin
from cellbus.plugins.contracts import (
    AskAgent,
    CallTool,
    ListSkills,
    ReadSkill,
    SkillSummary,
    SkillText,
    tool,
)

from . import _managing
from ._permissions import ALWAYS, ONLY_IF_DECLARED
from ._scripts import run_script

if TYPE_CHECKING:
    from ._reading import Skill

__all__ = ["skills"]

_MAX_FILE_BYTES = 4 << 20
_MAX_FILES_LISTED = 100


class SkillSettings(Message):
    path_keys: ClassVar = ("folders", "python", "install_to")

    folders: tuple[Path, ...] = ()
    python: str | None = None
    script_limit_s: PositiveFloat = 300
    install_to: Path | None = None

    @property
    def searched(self) -> tuple[Path, ...]:
        return (*self.folders, *filter(None, [self.install_to]))


def skills(folders: Iterable[str | os.PathLike[str]] = (), **settings: Any) -> Plugin:
    """Make the plugin for the skills in these folders. Of two with one name, the first wins."""
    plugin = Plugin("skills", settings=SkillSettings)
    plugin.lifespan(_lifespan)
    plugin.handle(ListSkills, effect="read")(list_skills)
    plugin.handle(ReadSkill, effect="read")(read_skill)
    plugin.guard(CallTool)(declared_tools_only)
    for function in (read_skill_file, run_skill_script):
        tool(plugin, effect="read", lazy=True)(
            function
        )  # A script can change nothing but its scratch folder.
    if settings.get("install_to"):
        tool(plugin, effect="read", lazy=True)(_managing.skill_list)
        tool(plugin, effect="write", lazy=True)(_managing.skill_create)
        tool(plugin, effect="external", lazy=True)(_managing.skill_install)
        plugin.guard(CallTool, target="skill_install")(_managing.ask_the_person)
    return plugin.configure(
        folders=[folders] if isinstance(folders, (str, os.PathLike)) else folders, **settings
    )


async def _lifespan() -> AsyncIterator[list[dict[str, "Skill"]]]:
    yield []  # The skills by name, once they have been wanted.


async def _all(ctx: Context) -> dict[str, "Skill"]:
    def read() -> dict[str, "Skill"]:
        from ._reading import find_skills

        found = find_skills(ctx.settings.searched)
        if unusable := [each.name for each in found if not each.usable]:
            message = "These skills are not used: %s. `cellbus skills check` says why."
            logging.getLogger("cellbus").warning(message, ascii(unusable)[1:-1])
        return {each.name: each for each in found if each.usable}

    if not ctx.state:
        ctx.state[:] = [await anyio.to_thread.run_sync(read)]
    known: dict[str, Skill] = ctx.state[0]
    return known


async def _named(name: str, ctx: Context) -> "Skill":
    if name not in (known := await _all(ctx)):
        near = "".join(
            f" Did you mean {each!r}?" for each in difflib.get_close_matches(name, known, 1)
        )
        raise CallFailed(f"No skill named {name!r}.{near}")
    return known[name]


async def _running(ctx: Context) -> list["Skill"]:
    """The skills that this call is made for, the outermost first."""
    requests = (above.request for above in ctx.ancestry if above.kind == "agent")
    return [
        await _named(each.skill, ctx)
        for each in requests
        if isinstance(each, AskAgent) and each.skill
    ]


async def list_skills(request: ListSkills, ctx: Context) -> list[SkillSummary]:
    return [
        SkillSummary(name=each.name, description=each.description)
        for each in (await _all(ctx)).values()
    ]


async def read_skill(request: ReadSkill, ctx: Context) -> SkillText:
    skill = await _named(request.name, ctx)

    def listing() -> list[str]:
        found = (
            path
            for name in ("scripts", "references", "assets")
            for path in (skill.folder / name).rglob("*")
        )
        files = itertools.islice((path for path in found if path.is_file()), _MAX_FILES_LISTED)
        return sorted(str(path.relative_to(skill.folder)) for path in files)

    text = skill.instructions
    if files := await ctx.run_in_thread(listing):
        text += (
            f"\n\nThis skill's files, for read_skill_file and run_skill_script: {', '.join(files)}"
        )
    declared = (
        None if skill.permissions is None else (*ALWAYS, *(each.tool for each in skill.permissions))
    )
    return SkillText(
        instructions=text, tools=declared, without=() if declared else ONLY_IF_DECLARED
    )


async def declared_tools_only(request: CallTool, ctx: Context) -> None:
    for skill in await _running(ctx):
        if skill.permissions is None:
            allowed = ctx.effect == "read" and request.name not in ONLY_IF_DECLARED
            declared = "only tools that read, and not the web"
        else:
            allowed = any(
                each.allows(request.name, request.arguments) for each in skill.permissions
            )
            declared = ", ".join(map(str, skill.permissions)) or "no tools"
        if not allowed and request.name not in ALWAYS:
            raise Denied(
                f"The skill {skill.name!r} may use {declared}, so not this call of {request.name}. "
                "Propose it with propose_steps."
            )


async def _own_file(path: str, ctx: Context) -> tuple[Path, Path]:
    if not (running := await _running(ctx)):
        raise Denied("Only a skill can use its own files. Start it with run_skill.")
    folder = running[-1].folder
    file = await ctx.run_in_thread((folder / path).resolve)
    if not file.is_relative_to(folder):
        raise Denied(f"{path!r} is outside the skill's folder.")
    if not await anyio.Path(file).is_file():
        raise CallFailed(f"The skill has no file {path!r}.")
    return folder, file


async def read_skill_file(path: str, ctx: Context) -> str:
    """Return the text of one of this skill's own files, such as references/api.md."""
    file = anyio.Path((await _own_file(path, ctx))[1])
    if (await file.stat()).st_size > _MAX_FILE_BYTES:
        raise CallFailed(f"{path!r} is over {_MAX_FILE_BYTES} bytes.")
    return await file.read_text(encoding="utf-8-sig")


async def run_skill_script(
    path: str, ctx: Context, arguments: tuple[str, ...] = (), stdin: str = ""
) -> dict[str, Any]:
    """Run one of this skill's own scripts. It can read only the skill's folder, so pass it data by stdin."""
    return await run_script(*await _own_file(path, ctx), list(arguments), stdin, ctx)
