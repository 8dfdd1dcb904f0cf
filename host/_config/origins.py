"""Importing a plugin from a file or an entry point. This blocks, and runs its code."""

import hashlib
import importlib.util
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from cellbus.kernel import Plugin, PluginError, describe

GROUP = "cellbus.plugins"


class _Fresh(SourceFileLoader):
    def get_code(self, fullname: str) -> Any:
        """Bytecode on disk could be stale, or be something other than the source that was trusted."""
        return self.source_to_code(self.get_data(self.path), self.path)


def entry_points() -> dict[str, Any]:
    import importlib.metadata

    return {each.name: each for each in importlib.metadata.entry_points(group=GROUP)}


def import_plugin(
    path: str | Path | None = None, entry_point: str | None = None, again: bool = False
) -> Plugin:
    """An entry point, or a file's variable `plugin`, is a `Plugin` or a function that makes one."""
    where = str(path or entry_point)
    try:
        found = _from_file(Path(path)) if path else _from_entry_point(where, again)
        plugin = found() if callable(found) else found
    except (Exception, SystemExit) as error:
        frames = [
            each
            for each in traceback.extract_tb(error.__traceback__)
            if path and each.filename == str(Path(path).resolve())
        ]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise PluginError(f"{where}{line}: {describe(error)}") from None
    if not isinstance(plugin, Plugin):
        raise PluginError(f'{where} must define `plugin = cellbus.Plugin("NAME")`.')
    return plugin


def _from_file(path: Path) -> Any:
    location = str(path.resolve())
    name = f"_cellbus_plugin_{hashlib.sha256(location.encode(errors='replace')).hexdigest()[:8]}"
    spec = importlib.util.spec_from_loader(name, loader := _Fresh(name, location))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return getattr(module, "plugin", None)


def _from_entry_point(name: str, again: bool) -> Any:
    if (point := entry_points().get(name)) is None:
        raise PluginError(
            f"No installed package has this plugin. There are: {', '.join(entry_points()) or 'none'}."
        )
    if again and (module := sys.modules.get(point.module)) is not None and module.__file__:
        _Fresh(module.__name__, module.__file__).exec_module(module)
    return point.load()


def source_of(path: str | Path | None = None, entry_point: str | None = None) -> Path | None:
    """The file that holds it, found without running it."""
    if path:
        return Path(path)
    point, search = entry_points().get(entry_point or ""), None
    spec = None
    for depth in range(len(parts := point.module.split(".") if point else [])):
        finders = (each.find_spec(".".join(parts[: depth + 1]), search) for each in sys.meta_path)
        if (spec := next(filter(None, finders), None)) is None:
            return None
        search = spec.submodule_search_locations
    return Path(spec.origin) if spec and spec.origin else None
