"""The commands view and serve."""

import contextlib
import os
import secrets
import signal
import socket
import threading
import webbrowser
from typing import Any

import anyio
import click

from cellbus.bus import dumps

from .._config.loading import with_standard
from .._replay.sources import open_source
from . import inputs


def _web() -> Any:
    try:
        import uvicorn  # noqa: F401

        from .. import web
    except ImportError:
        raise inputs.BadInput(
            "This needs the extra `web`. In cellbus's folder: pip install '.[web]'"
        ) from None
    return web


def _token() -> str:
    if len(token := os.environ.get("CELLBUS_TOKEN", "").strip() or secrets.token_urlsafe(24)) < 16:
        raise inputs.BadInput("CELLBUS_TOKEN needs at least 16 characters.")
    return token


def view_runs(run: str | None, no_browser: bool, port: int, as_json: bool, **flags: Any) -> None:
    web, token = _web(), _token()
    with inputs.one_line_errors():
        config = inputs.configure(**flags)
        journal, fragment = config.journal_path, ""
        if run is not None or flags["journal"] is not None:
            with open_source(run or "last", config) as source:
                journal, fragment = source.records.path, f"&run={source.run.id}"
    app = web.create_app(journal=journal, token=token)
    anyio.run(_serve, app, port, token, fragment, as_json, not no_browser)


def serve_host(
    plugins: Any, port: int, as_json: bool, quiet: bool, watch: bool, **flags: Any
) -> None:
    web, token = _web(), _token()

    async def main() -> None:
        async with everything.open(config.journal_path) as kernel:
            await _serve(
                web.create_app(kernel, token=token, approvals=approvals), port, token, "", as_json
            )

    with inputs.one_line_errors():
        config, approvals = inputs.configure(**flags), web.WebApprovals()
        own = inputs.load_plugins(plugins, config, watch)
        everything = with_standard(
            config, own if inputs.has_approver(own) else [*own, approvals], fire=True
        )
        anyio.run(main)


async def _serve(
    app: Any, port: int, token: str, fragment: str, as_json: bool, browse: bool = False
) -> None:
    import uvicorn

    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise inputs.BadInput(f"Can't listen on port {port}: {error.strerror}.") from None
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
    for number in (
        signal.SIGINT,
        signal.SIGTERM,
    ):  # uvicorn raises these again once it has stopped.
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    with contextlib.closing(listener):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        page = f"{url}#token={token}{fragment}"  # A fragment is never sent, nor logged.
        click.echo(dumps({"url": url, "token": token}) if as_json else f"{page}\nCtrl-C stops it.")
        if browse:
            threading.Thread(target=webbrowser.open, args=[page], daemon=True).start()
        await server.serve([listener])
