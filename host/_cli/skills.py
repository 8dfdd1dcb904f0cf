"""The command skills."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from cellbus.bus import dumps
from cellbus.plugins.skills._reading import Skill, find_skills, read_skill

from .._config import SKILL_FOLDERS
from .._host import skill_folders
from . import fetching, inputs, text


def _all(flags: dict[str, Any]) -> list[Skill]:
    with inputs.one_line_errors():
        return find_skills(skill_folders(inputs.configure(**flags)))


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
        for top in skill_folders(inputs.configure(**flags))
        if top.is_dir()
        for each in top.iterdir()
    )
    if (place := next((each for each in places if each.resolve() == skill.folder), None)) is None:
        raise inputs.BadInput(f"{skill.folder} is named in the configuration. Remove it there.")
    place.unlink() if place.is_symlink() else shutil.rmtree(place)
    click.echo(dumps({"removed": str(place)}) if as_json else text.line(f"Removed {place}."))


def add_skill(source: str, as_json: bool, **flags: Any) -> None:
    home = Path.home() / SKILL_FOLDERS[0]
    with tempfile.TemporaryDirectory() as temp:
        found = [read_skill(folder) for folder in fetching.fetch(source, Path(temp))]
        if not (usable := [each for each in found if each.usable]):
            raise inputs.BadInput(
                f"No skill that can be used is in {source}. {' '.join(found[0].warnings) if found else ''}"
            )
        names = [each.name for each in usable]
        if taken := [name for name in names if (home / name).exists() or names.count(name) > 1]:
            raise inputs.BadInput(
                f"There is a skill {taken[0]!r} already. First: cellbus skills remove {taken[0]}"
            )
        for skill in usable:
            fetching.check_tree(skill.folder)
        for skill in found:
            if skill.usable:
                shutil.copytree(
                    skill.folder, home / skill.name, ignore=shutil.ignore_patterns(".git")
                )
            _print(read_skill(home / skill.name) if skill.usable else skill, as_json)
