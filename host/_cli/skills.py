"""The command skills."""

import shutil
import sys
from pathlib import Path
from typing import Any

import click

from cellbus.bus import dumps
from cellbus.kernel import CallFailed
from cellbus.plugins.skills._fetching import install
from cellbus.plugins.skills._reading import Skill, find_skills

from .._config.model import SKILL_FOLDERS
from . import inputs, text


def _all(flags: dict[str, Any]) -> list[Skill]:
    with inputs.one_line_errors():
        return find_skills(inputs.configure(**flags).skill_folders)


def _named(name: str, flags: dict[str, Any]) -> Skill:
    everything = _all(flags)
    for skill in everything:
        if name in (skill.name, skill.folder.name):
            return skill
    raise inputs.BadInput(
        f"No skill named {name!r}. There are: {', '.join(s.name for s in everything) or 'none'}."
    )


def _print(skill: Skill, as_json: bool, **more: Any) -> None:
    tools = None if skill.permissions is None else [*map(str, skill.permissions)]
    if as_json:
        fields = {key: getattr(skill, key) for key in ("name", "description", "warnings", "usable")}
        click.echo(dumps(fields | {"allowed_tools": tools, "folder": str(skill.folder)} | more))
        return
    click.echo(text.line(f"{skill.name}: {skill.description}"))
    may = "tools that read, and confined cells" if tools is None else ", ".join(tools) or "no tools"
    for line in [f"may use: {may}"] * skill.usable + [
        f"warning: {each}" for each in skill.warnings
    ]:
        click.echo(f"  {text.line(line, 1000)}")
    for each in more.values():
        click.echo(f"\n{text.harmless(each)}")


def list_skills(as_json: bool, **flags: Any) -> None:
    for skill in _all(flags):
        _print(skill, as_json)


def show_skill(name: str, as_json: bool, **flags: Any) -> None:
    _print(skill := _named(name, flags), as_json, instructions=skill.instructions)


def check_skills(path: Path | None, as_json: bool, **flags: Any) -> None:
    if path is not None and not path.exists():
        raise inputs.BadInput(f"There is no {path}.")
    found = _all(flags) if path is None else find_skills([path if path.is_dir() else path.parent])
    for skill in (flawed := [each for each in found if each.warnings]):
        _print(skill, as_json)
    click.echo(f"{len(found)} skills, {len(flawed)} with warnings.", err=True)
    sys.exit(bool(flawed))


def remove_skill(name: str, as_json: bool, **flags: Any) -> None:
    skill = _named(name, flags)
    places = (
        each
        for top in inputs.configure(**flags).skill_folders
        if top.is_dir()
        for each in top.iterdir()
    )
    if (place := next((each for each in places if each.resolve() == skill.folder), None)) is None:
        raise inputs.BadInput(f"{skill.folder} is named in the configuration. Remove it there.")
    place.unlink() if place.is_symlink() else shutil.rmtree(place)
    click.echo(dumps({"removed": str(place)}) if as_json else text.line(f"Removed {place}."))


def add_skill(source: str, as_json: bool, **flags: Any) -> None:
    try:
        found = install(source, Path.home() / SKILL_FOLDERS[0])
    except CallFailed as error:
        raise inputs.BadInput(str(error)) from None
    for skill in found:
        _print(skill, as_json)
