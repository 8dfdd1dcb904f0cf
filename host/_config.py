"""Configuration: the user's file, then the workspace's, then the environment, then flags."""

import difflib
import hashlib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import platformdirs
from pydantic import Field, ValidationError

from cellbus.bus import Message
from cellbus.kernel import describe

FILE_NAME = "cellbus.toml"
_MAX_BYTES = 1 << 20
_ENVIRONMENT = {"CELLBUS_JOURNAL": "journal", "CELLBUS_MODEL": "model"}
# All that a workspace's own file may set. A cloned repository must gain nothing by being the
# working directory, so whatever could widen permissions has to come from the user.
_HARMLESS = {
    "cells": ("limit_s", "grace_s", "idle_s", "checkpoint", "max_"),
    "agents": ("max_",),
    "files": ("max_", "search_limit_s"),
}

Source = str | os.PathLike[str] | Mapping[str, Any] | None


class ConfigError(Exception):
    """Configuration can't be read, or makes no sense."""


class Config(Message):
    workspace: Path = Path()
    journal: Path | Literal[False] | None = None
    model: str | None = None
    autonomy: Literal["read-only", "supervised", "full"] = "supervised"
    providers: dict[str, Any] = Field(default_factory=dict)
    models: dict[str, Any] = Field(default_factory=dict)
    agents: dict[str, Any] = Field(default_factory=dict)
    plans: dict[str, Any] = Field(default_factory=dict)
    approvals: dict[str, Any] = Field(default_factory=dict)
    cells: dict[str, Any] = Field(default_factory=dict)
    files: dict[str, Any] = Field(default_factory=dict)

    @property
    def journal_path(self) -> Path | None:
        """By default one for each workspace, in the user's state directory."""
        if self.journal is not None:
            return self.journal or None
        key = hashlib.sha256(os.fsencode(self.workspace)).hexdigest()[:12]
        name = f"{self.workspace.name[:40]}-{key}.db"
        return platformdirs.user_state_path("cellbus") / "journals" / name


def load_config(source: Source, overrides: Mapping[str, Any]) -> tuple[Config, list[str]]:
    """Return the configuration, and notices for the user. This blocks.

    A `source` that is named takes the place of the workspace's file, and counts in full.
    """
    notices = []
    if source is None or isinstance(source, Mapping):
        named = _checked(source or {}, "config")
    else:
        named = _read(Path(source))
    workspace = Path(overrides.get("workspace") or named.get("workspace") or ".").resolve()
    if not workspace.is_dir():
        raise ConfigError(f"The workspace {workspace} is not a folder.")
    users, own = platformdirs.user_config_path("cellbus") / FILE_NAME, workspace / FILE_NAME
    if source is None and own.exists():
        named, ignored = _harmless(_read(own))
        if ignored:
            notices.append(
                f"Ignoring {', '.join(ignored)} in {own}, which could widen permissions. "
                f"To apply all of it, pass --config {FILE_NAME}."
            )
    layers = (
        _read(users) if users.exists() else {},
        named,
        {key: os.environ[name] for name, key in _ENVIRONMENT.items() if os.environ.get(name)},
        _checked({key: each for key, each in overrides.items() if each is not None}, "arguments"),
    )
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
    return Config.model_validate(merged | {"workspace": workspace}), notices


def _read(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise ConfigError(f"{path} is missing, or is not a file of at most {_MAX_BYTES} bytes.")
        table = _checked(tomllib.loads(path.read_text(encoding="utf-8-sig")), str(path))
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not TOML in UTF-8: {error}.") from None
    for key in {"workspace", "journal"}.intersection(table):
        table[key] = _beside(path, table[key])
    if "folders" in table.get("agents", {}):
        table["agents"]["folders"] = _beside(path, table["agents"]["folders"])
    cells = table.get("cells", {})
    for key in {"read", "write", "keep_files", "python"}.intersection(cells):
        if key != "python" or "/" in str(cells[key]):
            cells[key] = _beside(path, cells[key])
    return table


def _beside(file: Path, paths: Any) -> Any:
    """Paths in a file are relative to that file."""
    if isinstance(paths, list):
        return [_beside(file, each) for each in paths]
    return file.parent.absolute() / os.path.expanduser(paths) if isinstance(paths, str) else paths


def _checked(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    for key in table:
        if key not in Config.model_fields:
            near = difflib.get_close_matches(key, Config.model_fields, 1)
            hint = (
                f"Did you mean {near[0]!r}?"
                if near
                else f"It has: {', '.join(Config.model_fields)}."
            )
            raise ConfigError(f"{where}: there is no setting {key!r}. {hint}")
    try:
        Config(**table)
    except ValidationError as error:
        raise ConfigError(f"{where}: {describe(error)}") from None
    return dict(table)


def _harmless(table: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    kept: dict[str, Any] = {}
    ignored = []
    for key, value in table.items():
        if key in _HARMLESS:
            kept[key] = {name: value[name] for name in value if name.startswith(_HARMLESS[key])}
            ignored += [f"{key}.{name}" for name in value if name not in kept[key]]
        elif (key, value) == ("autonomy", "read-only"):
            kept[key] = value
        else:
            ignored.append(key)
    return kept, ignored
