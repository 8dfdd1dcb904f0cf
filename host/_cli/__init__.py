"""The commands and their flags. Each imports its work late, so that --help answers at once."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
_PATH = click.Path(path_type=Path, readable=False)


def _together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


_common = _together(
    click.option("--workspace", type=_PATH, metavar="DIR", help="The folder to work in. [.]"),
    click.option("--journal", type=_PATH, help="Where runs are recorded. [one for each workspace]"),
    click.option("--config", type=_PATH, help="Use this in place of the workspace's cellbus.toml."),
    click.option("--json", "as_json", is_flag=True, help="Print JSON Lines."),
)
_python = click.option(
    "--python", metavar="PATH", help="Run cells with this Python or environment."
)
_sandbox = _together(
    _python,
    click.option(
        "--allow-read", "read", multiple=True, metavar="PATH", help="Let cells read this."
    ),
    click.option(
        "--allow-write", "write", multiple=True, metavar="PATH", help="Let cells write this."
    ),
    click.option("--allow-net", "net", is_flag=True, help="Let cells use the network."),
    click.option(
        "--allow-env", "env", multiple=True, metavar="NAME", help="Give cells this variable."
    ),
    click.option("--unconfined", is_flag=True, help="Give cells all of your own access."),
    click.option("--keep-files", metavar="DIR", help="Copy the files that cells write to here."),
)
_running = _together(
    click.option(
        "--plugin",
        "plugins",
        type=_PATH,
        multiple=True,
        metavar="FILE",
        help="Load the variable `plugin` of this Python file. Can be repeated.",
    ),
    click.option("--model", metavar="PROVIDER:NAME", help="The default model."),
    click.option(
        "--autonomy",
        type=click.Choice(["read-only", "supervised", "full"]),
        help="Refuse, ask about or allow tools that write. [supervised]",
    ),
    click.option("--context", type=_PATH, metavar="FILE", help="Text for cells, as `context`."),
    click.option("--quiet", "-q", is_flag=True, help="Print output and the result, but no calls."),
    _sandbox,
    _common,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="cellbus")
def main() -> None:
    """Run Python cells and agents that you can watch and stop, and look back at their runs.

    Exit status: 0 done, 1 the run failed, 2 bad usage or configuration, 130 cancelled.
    """


@main.command()
@click.argument("file", type=_PATH)
@click.option(
    "--limit-s",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Each cell's time limit. [300]",
)
@_running
def run(**flags: Any) -> None:
    """Run a script. Lines that start with "# %%" split it into cells.

    Such a line can give its cell a time limit, and let the script go on if the cell fails:

    \b
        # %% Try the slow way  limit_s=2 may_fail=true
    """
    from .run import run_script

    run_script(**flags)


_agent = click.option(
    "--agent", default="orchestrator", metavar="ID", help="Who to ask. [orchestrator]"
)


@main.command()
@click.argument("prompt")
@_agent
@_running
def ask(**flags: Any) -> None:
    """Give an agent one task, and wait for its answer. A PROMPT of "-" is read from stdin."""
    from .run import ask_once

    ask_once(**flags)


@main.command()
@_agent
@_running
def chat(**flags: Any) -> None:
    """Talk with an agent. Ctrl-C stops a turn, and Ctrl-D leaves."""
    from .chat import converse

    converse(**flags)


@main.command()
@click.option("--limit", type=click.IntRange(1), default=50, help="How many to list. [50]")
@_common
def runs(**flags: Any) -> None:
    """List the journal's runs, the newest first."""
    from .history import list_runs

    list_runs(**flags)


@main.command()
@click.argument("run")
@click.option("--all", "expand", is_flag=True, help="List every call of a big batch.")
@_common
def show(**flags: Any) -> None:
    """Show a run's calls. RUN is an id, a unique prefix, or "last"."""
    from .history import show_run

    show_run(**flags)


@main.command()
@_python
@_common
def doctor(**flags: Any) -> None:
    """Try each protection on this machine, and report which hold."""
    from .doctor import examine

    examine(**flags)
