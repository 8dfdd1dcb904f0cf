"""Configuration: the user's file, then the workspace's, then the environment, then flags."""

import contextlib
import difflib
import hashlib
import importlib
import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs
import platformdirs
from pydantic import Field, PositiveFloat, ValidationError

from cellbus.bus import Message
from cellbus.kernel import describe
from cellbus.plugins._disk import parse_toml

from . import trust as _trust

FILE_NAME = "cellbus.toml"
SKILL_FOLDERS, AGENT_FOLDER = (".agents/skills", ".claude/skills"), ".agents/definitions"
OPTIONAL_TABLES = ("cells", "files", "memory", "schedules", "shell", "skills", "storage", "web")
STANDARD_TABLES = ("agents", "approvals", "models", "plans", "remote", "wallet", *OPTIONAL_TABLES)
# Settings of the standard plugins that are no keys: the host sets them, or they have no effect.
_NO_KEYS = {
    "agents": {"definitions"},
    "approvals": {"autonomy"},
    "cells": {"had_grants", "head_start", "installs_any", "recorded_packages"},
    "files": {"workspace"},
    "memory": {"folder", "manual", "workspace"},
    "models": {"default", "providers"},
    "schedules": {"folder", "timezone"},
    "shell": {
        "checkpoint",
        "head_start",
        "max_checkpoint_bytes",
        "max_value_bytes",
        "preload",
        "workspace",
    },
    "storage": {"folder"},
    "web": {"resolver"},
}
_MAX_BYTES = 1 << 20
_ENVIRONMENT = {
    "CELLBUS_JOURNAL": "journal",
    "CELLBUS_MODEL": "model",
    "CELLBUS_AUTONOMY": "autonomy",
}
# All that a workspace may set until it is trusted. The rest could widen permissions.
_HARMLESS = {
    "cells": ("limit_s", "grace_s", "idle_s", "checkpoint", "save", "max_"),
    "agents": ("max_",),
    "files": ("max_", "search_limit_s"),
}
_PATH_KEYS = {
    "workspace",
    "journal",
    "data",
    "install_to",
    "read",
    "write",
    "keep_files",
    "python",
    "folders",
    "path",
    "cwd",
}

Source = str | os.PathLike[str] | Mapping[str, Any] | None
Table = dict[str, Any]


class ConfigError(Exception):
    """Configuration can't be read, or makes no sense."""


class Grants(Message):
    hear: tuple[str, ...] = ()
    publish: tuple[str, ...] = ()
    call: tuple[str, ...] = ()
    handle: tuple[str, ...] = ()
    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()
    net: bool = False
    env: tuple[str, ...] = ()


class PluginEntry(Message):
    enabled: bool = True
    path: Path | None = None
    settings: Table = Field(default_factory=dict)
    start_timeout_s: PositiveFloat = 30
    isolated: bool = False
    python: Path | None = None
    grants: Grants = Grants()


class Config(Message):
    workspace: Path = Path()
    journal: Path | Literal[False] | None = None
    data: Path | None = None
    timezone: str | None = None
    model: str | None = None
    autonomy: Literal["read-only", "supervised", "full"] = "supervised"
    plugins: dict[str, PluginEntry] = Field(default_factory=dict)
    mcp: dict[str, Table] = Field(default_factory=dict)
    providers: Table = Field(default_factory=dict)
    agents: Table = Field(default_factory=dict)
    approvals: Table = Field(default_factory=dict)
    cells: Table = Field(default_factory=dict)
    files: Table = Field(default_factory=dict)
    models: Table = Field(default_factory=dict)
    plans: Table = Field(default_factory=dict)
    skills: Table = Field(default_factory=dict)
    memory: Table = Field(default_factory=dict)
    schedules: Table = Field(default_factory=dict)
    shell: Table = Field(default_factory=dict)
    storage: Table = Field(default_factory=dict)
    wallet: Table = Field(default_factory=dict)
    web: Table = Field(default_factory=dict)
    remote: Table = Field(default_factory=dict)
    toolkits: dict[str, Table] = Field(default_factory=dict)

    @property
    def has_cells(self) -> bool:
        return bool(self.cells.get("enabled", True)) and os.environ.get("CELLBUS_CELLS") != "0"

    @property
    def journal_path(self) -> Path | None:
        """By default one for each workspace, in the user's state directory."""
        if self.journal is not None:
            return self.journal or None
        return platformdirs.user_state_path("cellbus") / "journals" / f"{self._own_name}.db"

    @property
    def data_path(self) -> Path:
        """Where memory, schedules, artefacts and connections are kept."""
        return self.data or platformdirs.user_data_path("cellbus") / "workspaces" / self._own_name

    @property
    def _own_name(self) -> str:
        key = hashlib.sha256(os.fsencode(self.workspace)).hexdigest()[:12]
        return f"{self.workspace.name[:40]}-{key}"


@attrs.frozen
class WorkspaceOffer:
    """What a workspace would add: all of it, the part that needs no trust, and the rest by name."""

    whole: Table
    harmless: Table
    items: list[str]
    files: list[Path]


def workspace_offer(
    workspace: Path, *, with_file: bool = True, strict: bool = True
) -> WorkspaceOffer:
    own, servers = workspace / FILE_NAME, workspace / ".mcp.json"
    table = _read(own) if with_file and own.exists() else {}
    harmless, items = _harmless(table)
    files = [own] if items else []
    if servers.exists():
        # A file that is broken can't have been trusted as it is, so a run just goes on without it.
        with contextlib.suppress(*() if strict else (ConfigError,)):
            table = _merge({"mcp": _read_servers(servers)}, table)
        items.append(".mcp.json")
        files.append(servers)
    found = (("skills", name) for name in SKILL_FOLDERS)
    for key, name in (
        (*found, ("agents", AGENT_FOLDER)) if workspace != Path.home().resolve() else ()
    ):
        if (workspace / name).is_dir():
            table = _merge(table, {key: {"folders": [workspace / name]}})
            items.append(name)
    named = (workspace / each for each in _code_named_in(table) if "\0" not in str(each))
    files += [path for path in named if os.path.exists(path) and path.resolve() != workspace]
    return WorkspaceOffer(table, harmless, items, files)


def _code_named_in(table: Table) -> Iterator[str | Path]:
    yield from (entry["path"] for entry in table.get("plugins", {}).values() if "path" in entry)
    for key in ("skills", "agents"):
        yield from _listed(table.get(key, {}).get("folders", []))
    for server in (*table.get("mcp", {}).values(), *table.get("toolkits", {}).values()):
        words = map(str, (server.get("command", ""), *_listed(server.get("args", []))))
        yield from (
            word for word in words if Path(word).suffix in (".py", ".js", ".mjs", ".ts", ".sh")
        )


def load_config(source: Source, overrides: Mapping[str, Any]) -> tuple[Config, list[str]]:
    """Return the configuration, and notices for the user. This blocks.

    A `source` that is named takes the place of the workspace's file, and needs no trust.
    """
    named = (
        _checked(source or {}, "config")
        if source is None or isinstance(source, Mapping)
        else _read(Path(source))
    )
    workspace = Path(overrides.get("workspace") or named.get("workspace") or ".").resolve()
    if not workspace.is_dir():
        raise ConfigError(f"The workspace {workspace} is not a folder.")
    offer, notices = workspace_offer(workspace, with_file=source is None, strict=False), []
    own = offer.whole
    if (
        offer.items
        and (state := _trust.state(workspace, workspace_offer(workspace, strict=False).files))
        != "trusted"
    ):
        own, why = (
            offer.harmless,
            "has changed since it was trusted" if state == "changed" else "is not trusted",
        )
        notices.append(
            f"Ignoring {', '.join(offer.items)}: this workspace {why}. See `cellbus trust --help`."
        )
    users = platformdirs.user_config_path("cellbus") / FILE_NAME
    homes = {"skills": {"folders": [Path.home() / name for name in SKILL_FOLDERS]}}
    if (Path.home() / AGENT_FOLDER).is_dir():
        homes["agents"] = {"folders": [Path.home() / AGENT_FOLDER]}
    variables: Table = {
        key: os.environ[name] for name, key in _ENVIRONMENT.items() if os.environ.get(name)
    }
    if os.environ.get("CELLBUS_REDIS"):
        variables["remote"] = {"url": os.environ["CELLBUS_REDIS"]}
    given = {key: each for key, each in overrides.items() if each is not None}
    merged: Table = homes
    for layer in (
        _read(users) if users.exists() else {},
        own,
        named,
        _checked(variables, "The environment"),
        _checked(given, "arguments"),
    ):
        merged = _merge(merged, layer)
    return Config.model_validate(merged | {"workspace": workspace}), notices


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _merge(lower: Table, upper: Mapping[str, Any]) -> Table:
    """Tables merge, and folders add up, the more specific last. Anything else is replaced."""
    merged = dict(lower)
    for key, value in upper.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            value = _merge(merged[key], value)
        merged[key] = (
            [*_listed(merged.get(key, [])), *_listed(value)] if key == "folders" else value
        )
    return merged


def _parse(path: Path, parse: Callable[[str], Any], kind: str) -> Any:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise ConfigError(f"{path} is missing, or is not a file of at most {_MAX_BYTES} bytes.")
        return parse(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not {kind} in UTF-8: {error}.") from None


def _read(path: Path) -> Table:
    table: Table = _beside(
        path.parent.absolute(), _checked(_parse(path, parse_toml, "TOML"), str(path))
    )
    return table


def _read_servers(path: Path) -> Table:
    def parse(text: str) -> Any:
        try:
            return json.loads(text.strip() or "{}")
        except ValueError:
            import json5  # Editors allow comments and trailing commas in this file.

            return json5.loads(text)

    data = _parse(path, parse, "JSON")
    servers = data.get("mcpServers", data.get("servers", data)) if isinstance(data, dict) else None
    if not isinstance(servers, dict) or not all(
        isinstance(each, dict) for each in servers.values()
    ):
        raise ConfigError(
            f'{path} must look like {{"mcpServers": {{"NAME": {{"command": ...}}}}}}.'
        )
    ours = (
        "command",
        "args",
        "env",
        "cwd",
        "url",
        "headers",
    )  # Other clients keep their own keys here too.
    return {
        name: {key: server[key] for key in ours if server.get(key) is not None}
        for name, server in servers.items()
        if not server.get("disabled")
    }


def _beside(folder: Path, value: Any, key: str = "") -> Any:
    """Paths in a file are relative to that file."""
    if isinstance(value, dict) and key not in ("settings", "context", "env", "headers"):
        return {name: _beside(folder, each, name) for name, each in value.items()}
    if isinstance(value, list) and key in _PATH_KEYS:
        return [_beside(folder, each, key) for each in value]
    is_path = (
        isinstance(value, str)
        and key in _PATH_KEYS
        and (key != "python" or "/" in value or value[:1] == ".")
    )
    return folder / os.path.expanduser(value) if is_path else value


def _checked(table: Mapping[str, Any], where: str) -> Table:
    try:
        Config.model_validate(table)
    except ValidationError as error:
        for place in (each["loc"] for each in error.errors() if each["type"] == "extra_forbidden"):
            known = {1: Config, 3: PluginEntry}.get(len(place), Grants).model_fields  # type: ignore[attr-defined]
            raise _unknown(where, place, known) from None
        raise ConfigError(f"{where}: {describe(error)}") from None
    _check_standard(table, where)
    return dict(table)


def _check_standard(table: Mapping[str, Any], where: str) -> None:
    """Catch a misspelt key while it is still known which file it is in."""
    for name in filter(table.get, STANDARD_TABLES):
        known = keys_of(name)
        for key in table[name].keys() - known.keys():
            raise _unknown(where, (name, key), known)


def _unknown(where: str, place: Sequence[object], known: Collection[str]) -> ConfigError:
    near = difflib.get_close_matches(str(place[-1]), known, 1)
    hint = f"Did you mean {near[0]!r}?" if near else f"There are: {', '.join(sorted(known))}."
    return ConfigError(f"{where}: there is no setting {'.'.join(map(str, place))!r}. {hint}")


def keys_of(name: str) -> dict[str, Any]:
    """The keys of a standard plugin's table, with their defaults."""
    if name == "remote":
        from .._proxy.redis.wire import RemoteSettings

        model: type[Message] = RemoteSettings
    else:
        make = getattr(importlib.import_module(f"cellbus.plugins.{name}"), name)
        model = type((make(".") if name in ("memory", "schedules", "storage") else make()).settings)
    fields = model.model_fields.items()
    keys = {key: each.default for key, each in fields if key not in _NO_KEYS.get(name, ())}
    if name == "agents":
        keys["folders"] = ()
    return keys | ({"enabled": True} if name in OPTIONAL_TABLES else {})


def _harmless(table: Table) -> tuple[Table, list[str]]:
    kept: Table = {}
    rest = []
    for key, value in table.items():
        if key in _HARMLESS:
            kept[key] = {name: value[name] for name in value if name.startswith(_HARMLESS[key])}
            rest += [f"{key}.{name}" for name in value if name not in kept[key]]
        elif key == "timezone" or (key, value) == ("autonomy", "read-only"):
            kept[key] = value
        else:
            rest += [f"{key}.{name}" for name in value] if isinstance(value, dict) else [key]
    return kept, rest
