"""A kernel with the standard plugins."""

import contextlib
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any

import anyio.to_thread

from cellbus.kernel import Kernel, Plugin, PluginError, open_kernel
from cellbus.plugins.agents import agents
from cellbus.plugins.approvals import approvals
from cellbus.plugins.cells import cells, installer
from cellbus.plugins.clock import clock
from cellbus.plugins.contracts import CallTool
from cellbus.plugins.files import files
from cellbus.plugins.memory import memory
from cellbus.plugins.models import models
from cellbus.plugins.plans import plans
from cellbus.plugins.schedules import schedules
from cellbus.plugins.scripts import scripts
from cellbus.plugins.shell import shell
from cellbus.plugins.skills import skills
from cellbus.plugins.storage import storage
from cellbus.plugins.wallet import wallet
from cellbus.plugins.web import web

from .extensions import configured
from .settings import OPTIONAL_TABLES, SKILL_FOLDERS, Config, ConfigError, Source, load_config

_SHARED_WITH_SHELL = ("python", "read", "write", "net", "env", "unconfined")


def skill_folders(config: Config) -> list[Path]:
    """The most specific first, since the first of a name wins."""
    return [Path(each) for each in reversed(config.skills.get("folders", []))]


def with_standard(
    config: Config, plugins: Sequence[Plugin], *, extensions: bool = True, fire: bool = False
) -> list[Plugin]:
    """Add the standard plugins, but for any whose name is taken, and without any tool that is.

    They come last, so that no one is asked to approve what a host's own guard would refuse.
    """
    try:
        standard = list(_standard(config, fire))
    except PluginError as error:
        raise ConfigError(str(error)) from None
    added = configured(config) if extensions else []
    names = {getattr(plugin, "name", None) for plugin in plugins}
    for plugin in (*plugins, *added):
        for cls, target in getattr(plugin, "_handlers", ()):
            for each in standard if cls is CallTool else ():
                each._handlers.pop((cls, target), None)
    return [*plugins, *(plugin for plugin in (*standard, *added) if plugin.name not in names)]


def _standard(config: Config, fire: bool) -> Iterator[Plugin]:
    tables = {name: dict(getattr(config, name)) for name in OPTIONAL_TABLES}
    on = {name for name, table in tables.items() if table.pop("enabled", True)}
    data, here = config.data_path, {"workspace": config.workspace}
    grants = {key: tables["cells"][key] for key in _SHARED_WITH_SHELL if key in tables["cells"]}
    if config.remote.get("url"):
        from ..remote import remote

        yield remote(**config.remote)
    if "files" in on:
        yield files(**tables["files"] | here)
    if config.has_cells:
        yield from (cells(**tables["cells"]), scripts(), installer())
    if "shell" in on:
        yield shell(**grants | tables["shell"] | here)
    if "web" in on:
        is_online = bool(grants.get("net") or grants.get("unconfined")) or config.autonomy == "full"
        yield web(**{"for_scripts": is_online} | tables["web"])
    if "storage" in on:
        yield storage(data, **tables["storage"])
    if "memory" in on:
        yield memory(data, workspace=config.workspace, manual=Path(__file__).parents[1] / "_manual")
    if "schedules" in on:
        yield schedules(data, **{"timezone": config.timezone, "fire": fire} | tables["schedules"])
    if "skills" in on:
        own: dict[str, Any] = {"install_to": Path.home() / SKILL_FOLDERS[0]} | tables["skills"]
        yield skills(**own | {"folders": skill_folders(config)})
    if config.toolkits:
        from cellbus.plugins.mcp import toolkits

        yield toolkits(data, {k: {"cwd": config.workspace} | v for k, v in config.toolkits.items()})
    yield clock(config.timezone)
    yield models(config.model, providers=config.providers).configure(**config.models)
    yield agents(**config.agents)
    yield plans(**config.plans)
    yield wallet(**config.wallet)
    yield approvals(**config.approvals | {"autonomy": config.autonomy})


@contextlib.asynccontextmanager
async def open_host(
    *plugins: Plugin, config: Source = None, **overrides: Any
) -> AsyncIterator[Kernel]:
    """Run a kernel with these plugins and the standard ones, as the command line does.

    `config` is a TOML file or a mapping, in place of the workspace's `cellbus.toml`. Keywords
    override its keys: ``open_host(workspace="data", journal=False, cells={"limit_s": 10})``.
    """
    settings, notices = await anyio.to_thread.run_sync(load_config, config, overrides)
    for notice in notices:
        logging.getLogger("cellbus").warning("%s", notice)
    everything = await anyio.to_thread.run_sync(with_standard, settings, plugins)
    async with open_kernel(*everything, journal=settings.journal_path) as kernel:
        yield kernel
