"""A kernel with the standard plugins."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import anyio.to_thread

from cellbus.kernel import Kernel, Plugin, PluginError, open_kernel
from cellbus.plugins.agents import agents
from cellbus.plugins.approvals import approvals
from cellbus.plugins.cells import cells
from cellbus.plugins.files import files
from cellbus.plugins.models import models
from cellbus.plugins.plans import plans
from cellbus.plugins.scripts import scripts
from cellbus.plugins.skills import skills

from ._config import Config, ConfigError, Source, load_config
from ._extensions import configured


def skill_folders(config: Config) -> list[Path]:
    """The most specific first, since the first of a name wins."""
    return [Path(each) for each in reversed(config.skills.get("folders", []))]


def with_standard(
    config: Config, plugins: Sequence[Plugin], *, extensions: bool = True
) -> list[Plugin]:
    """Add the standard plugins, but for any whose name is taken.

    They come last, so that no one is asked to approve what a host's own guard would refuse.
    """
    folders = skill_folders(config)
    try:
        cell_settings = dict(config.cells)
        with_cells = cell_settings.pop("enabled", True) and os.environ.get("CELLBUS_CELLS") != "0"
        standard = (
            files(**config.files | {"workspace": config.workspace}),
            *([cells(**cell_settings), scripts()] if with_cells else []),
            models(config.model, providers=config.providers).configure(**config.models),
            agents(**config.agents),
            *(
                [skills(**config.skills | {"folders": folders})]
                if any(map(Path.is_dir, folders))
                else []
            ),
            plans(**config.plans),
            approvals(**config.approvals | {"autonomy": config.autonomy}),
        )
    except PluginError as error:
        raise ConfigError(str(error)) from None
    taken = {getattr(plugin, "name", None) for plugin in plugins}
    added = configured(config) if extensions else []
    return [*plugins, *(plugin for plugin in (*standard, *added) if plugin.name not in taken)]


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
