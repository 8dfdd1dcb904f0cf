"""The commands plugins, trust and mcp."""

import json
import keyword
import re
import sys
from pathlib import Path
from typing import Any

import anyio
import click

from cellbus.bus import dumps, encode
from cellbus.kernel import CallError, describe, lowlevel
from cellbus.plugins.contracts import CellPrinted, RunCell

from .._config import trust
from .._config.files import workspace_offer
from .._config.loading import PluginSet, with_standard
from .._config.model import Config
from .._config.origins import entry_points
from . import inputs, text


def list_plugins(as_json: bool, **flags: Any) -> None:
    with inputs.one_line_errors():
        config = inputs.configure(**flags)
        rows = anyio.run(_survey, config, with_standard(config, []))
    off = {*entry_points(), *config.plugins} - {row["name"] for row in rows}
    rows += [
        {"name": name, "origin": _origin(name, config), "state": "not enabled"}
        for name in sorted(off)
    ]
    if not as_json:
        standard = [row for row in rows if (row["origin"], row["state"]) == ("cellbus", "loaded")]
        click.echo(f"Standard, in full with --json: {', '.join(row['name'] for row in standard)}")
        rows = [row for row in rows if row not in standard]
    for row in rows:
        if as_json:
            click.echo(dumps(encode(row)))
            continue
        click.echo(text.line(f"{row.pop('name')}: {row.pop('state')}, from {row.pop('origin')}"))
        for key, value in row.items():
            if value:
                shown = ", ".join(value) if isinstance(value, list) else text.value(value)
                click.echo(f"  {text.line(f'{key}: {shown}', 2000)}")


async def _survey(config: Config, plugins: PluginSet) -> list[dict[str, Any]]:
    async with plugins.open() as kernel:
        rows = []
        for name, loaded in list(lowlevel.runtime_of(kernel).registry.plugins.items())[1:]:
            plugin, entry = loaded.definition, config.plugins.get(name)
            grants: Any = "all of the host's access"
            if confined := entry is not None and entry.isolated:
                grants = config.plugins[name].grants.model_dump(exclude_defaults=True) or "none"
            rows.append({
                "name": name,
                "origin": _origin(name, config),
                "state": "failed" if loaded.failure else "isolated" if confined else "loaded",
                "error": loaded.failure and describe(loaded.failure),
                "tools": [target for cls, target in plugin.handlers if cls.__traits__.kind == "tool"],
                "events": [cls.__type_name__ for each in plugin.subscribers for cls in each.types],
                "guards": sorted({each.request_type.__type_name__ for each in plugin.guards}),
                "grants": grants,
            })  # fmt: skip
        return rows


def _origin(name: str, config: Config) -> str:
    if name.startswith("mcp."):
        return "an MCP server"
    if name in config.plugins and config.plugins[name].path:
        return str(config.plugins[name].path)
    point = entry_points().get(name)
    if point is not None:
        return f"the package {point.dist.name} {point.dist.version}"
    return "an entry point" if name in config.plugins else "cellbus"


def new_plugin(name: str) -> None:
    module = name.replace("-", "_")
    if (
        not re.fullmatch(r"[a-z][a-z0-9_]*[a-z0-9]", module)
        or keyword.iskeyword(module)
        or module in {*sys.stdlib_module_names, "cellbus"}
    ):
        raise inputs.BadInput(
            f"A plugin's name is like word-count, and is not that of a module: not {name!r}."
        )
    if Path(name).exists():
        raise inputs.BadInput(f"{name} exists already.")
    files = {
        "pyproject.toml": "pyproject",
        f"{module}.py": "module",
        f"tests/test_{module}.py": "test",
    }
    for path, template in files.items():
        source = (Path(__file__).parent / "builtin" / f"{template}.txt").read_text()
        Path(name, path).parent.mkdir(parents=True, exist_ok=True)
        Path(name, path).write_text(source.replace("NAME", name).replace("MODULE", module))
    click.echo(
        f"pip install -e ./{name} && pytest {name}\nThen enable it in cellbus.toml: [plugins.{name}]"
    )


def trust_workspace(revoke: bool, workspace: Path | None, as_json: bool, **flags: Any) -> None:
    folder = (workspace or Path()).resolve()
    if revoke:
        trust.revoke(folder)
        click.echo(
            dumps({"trusted": False}) if as_json else text.line(f"{folder} is no longer trusted.")
        )
        return
    with inputs.one_line_errors():
        offer = workspace_offer(folder)
    try:
        trust.grant(folder, offer.files)
    except (OSError, trust.TooMuch) as error:
        raise inputs.BadInput(str(error)) from None
    if as_json:
        click.echo(dumps({"trusted": True, "items": offer.items, "files": encode(offer.files)}))
        return
    click.echo(
        text.line(
            f"Trusted, until any of it changes, in {folder}:"
            if offer.items
            else "Nothing here needs trust."
        )
    )
    for key, value in offer.whole.items():
        for name, each in value.items() if isinstance(value, dict) else [("", value)]:
            if name not in offer.harmless.get(key, ()) or not name:
                if isinstance(each, dict):  # These may hold keys.
                    each = {k: sorted(v) if k in ("env", "headers") else v for k, v in each.items()}
                click.echo(f"  {text.line(f'{key} {name} = {json.dumps(encode(each))}', 1000)}")
    for folder in offer.whole.get("skills", {}).get("folders", ()):
        for skill in sorted(Path(folder).glob("*/")):
            click.echo(f"  {text.line(f'skill {skill.name}')}")


def serve_mcp(plugins: Any, as_json: bool, quiet: bool, watch: bool, **flags: Any) -> None:
    try:
        from mcp.server.mcpserver import Context, MCPServer
        from mcp.server.mcpserver.exceptions import ToolError
    except ImportError:
        raise inputs.BadInput(
            "This needs the extra `mcp`. In cellbus's folder: pip install '.[mcp]'"
        ) from None

    async def main() -> None:
        async with (
            everything.open(config.journal_path) as kernel,
            kernel.open_run() as run,
        ):
            server = MCPServer("cellbus", log_level="WARNING")

            @server.tool()
            async def run_cell(
                code: str, ctx: Context[Any, Any], session: str = "main"
            ) -> dict[str, Any]:
                """Run Python in a confined session that keeps its variables, and give the last value.

                A cell has no network, and reaches files through `tools`: see dir(tools).
                """

                async def relay() -> None:
                    count = 0
                    async for envelope in events:
                        if envelope.call_id == handle.call_id and isinstance(
                            envelope.event, CellPrinted
                        ):
                            await ctx.report_progress(
                                count := count + 1, message=envelope.event.text
                            )

                events, handle = (
                    run.events(CellPrinted),
                    run.start(RunCell(code=code, session=session)),
                )
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(relay)
                    try:
                        result: Any = await handle.result()
                    except CallError as error:
                        result = error
                    finally:
                        handle.cancel()
                        tasks.cancel_scope.cancel()
                if isinstance(result, CallError):
                    raise ToolError(str(result))
                fields = result.model_dump(exclude_defaults=True, exclude={"displays"})
                # A picture's base64 would only fill the client's context.
                shown = [
                    each.data.get("text/plain") for each in result.displays if not each.is_value
                ]
                return dict(encode(fields | ({"displays": shown} if shown else {})))

            await server.run_stdio_async()

    with inputs.one_line_errors():
        config = inputs.configure(**flags)
        everything = with_standard(config, inputs.load_plugins(plugins, config, watch))
        anyio.run(main)
