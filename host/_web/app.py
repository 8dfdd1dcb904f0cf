"""The routes of the timeline and of a kernel. `cellbus.web` is the public face of this."""

import functools
import itertools
import json
import os
import secrets
import urllib.parse
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import anyio
import anyio.to_thread
from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import Field, NonNegativeFloat

from cellbus.bus import JournalError, Message, Records, dumps, encode, event_line, read_journal
from cellbus.kernel import CallError, Context, Kernel, Plugin, Run, lowlevel
from cellbus.kernel import Request as CallRequest
from cellbus.plugins.contracts import (
    Approval,
    AskAgent,
    CloseSession,
    ListSessions,
    RequestApproval,
    RunCell,
)

from . import control, viewer

T = TypeVar("T")
_MAX_BODY_BYTES = 64 << 20
_POLL_S = 0.25


class WebApprovals(Plugin):
    """A plugin that keeps each `RequestApproval` waiting until it is answered over HTTP."""

    def __init__(self) -> None:
        super().__init__("web-approvals")
        self._waiting: dict[
            tuple[str | None, str], tuple[RequestApproval, Callable[[Approval], None]]
        ] = {}
        self.handle(RequestApproval, effect="read")(self._wait)

    async def _wait(self, request: RequestApproval, ctx: Context) -> Approval:
        send, receive = anyio.create_memory_object_stream[Approval](1)
        with send, receive:
            self._waiting[ctx.run_id, ctx.call_id] = request, send.send_nowait
            try:
                return await receive.receive()
            finally:
                self._waiting.pop((ctx.run_id, ctx.call_id), None)


class NewRun(Message):
    tags: dict[str, str] = Field(default_factory=dict)
    budget: dict[str, Annotated[NonNegativeFloat, Field(allow_inf_nan=False)]] = Field(
        default_factory=dict
    )


def create_app(
    kernel: Kernel | None = None,
    *,
    token: str,
    journal: str | os.PathLike[str] | None = None,
    approvals: WebApprovals | None = None,
    hosts: Iterable[str] = ("127.0.0.1", "localhost", "::1"),
) -> FastAPI:
    """Make the app, to serve or to mount. With only a `journal`, it is a viewer.

    Each request needs a Host among `hosts`, and no Origin but its own. Each but that for the page
    itself needs ``Authorization: Bearer TOKEN``. The token gives all of the kernel's runs.
    """
    if len(token) < 16:
        raise ValueError("A token needs at least 16 characters.")
    own = kernel and lowlevel.runtime_of(kernel).bus.journal
    service = _Service(
        kernel, Path(journal) if journal else own.path if own else None, approvals or WebApprovals()
    )
    allowed, page = frozenset(hosts), viewer.page()

    async def authorise(
        given: Annotated[
            HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))
        ],
    ) -> None:
        if given is None or not secrets.compare_digest(given.credentials.encode(), token.encode()):
            raise HTTPException(
                401, "The token is missing or wrong. Open the address that was printed."
            )

    app = FastAPI(title="cellbus", version="1", docs_url=None, redoc_url=None)
    api = APIRouter(prefix="/api", dependencies=[Depends(authorise)])
    for method, path, endpoint in service.routes():
        api.add_api_route(path, endpoint, methods=[method], response_model=None)
    app.include_router(api)
    app.add_api_route(
        "/",
        lambda: HTMLResponse(page, headers={"X-Frame-Options": "DENY"}),
        include_in_schema=False,
    )
    app.add_middleware(_Gate, hosts=allowed)
    return app


class _Gate:
    """Keeps out other sites' pages, which a browser would let reach a local port."""

    def __init__(self, app: Any, hosts: frozenset[str]) -> None:
        self._app, self._hosts = app, hosts

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        refusal = self._refusal(Request(scope).headers) if scope["type"] == "http" else None
        app = self._app if refusal is None else JSONResponse({"detail": refusal[1]}, refusal[0])
        await app(scope, receive, send)

    def _refusal(self, headers: Any) -> tuple[int, str] | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        try:
            if urllib.parse.urlsplit(f"//{host}").hostname not in self._hosts:
                return 403, "That Host is not allowed."
            if origin is not None and urllib.parse.urlsplit(origin).netloc != host:
                return 403, "That Origin is not allowed."
            if (
                "transfer-encoding" in headers
                or int(headers.get("content-length", 0)) > _MAX_BODY_BYTES
            ):
                return 413, f"A body needs a Content-Length of at most {_MAX_BODY_BYTES}."
        except ValueError:
            return 400, "A header is malformed."
        return None


def _json(value: Any, status: int = 200) -> Response:
    return Response(dumps(encode(value)), status, media_type="application/json")


class _Service:
    def __init__(
        self, kernel: Kernel | None, journal: Path | None, approvals: WebApprovals
    ) -> None:
        self._kernel, self._journal = kernel, journal
        self._waiting = approvals._waiting  # noqa: SLF001  # The two classes are halves of one thing.

    def routes(self) -> list[tuple[str, str, Callable[..., Any]]]:
        viewing: list[tuple[str, str, Callable[..., Any]]] = [
            ("GET", "/runs", self.list_runs),
            ("GET", "/runs/{run}/timeline", self.get_timeline),
            ("GET", "/runs/{run}/calls/{call}", self.get_call),
            ("GET", "/runs/{run}/search", self.search),
            ("GET", "/runs/{run}/events", self.follow_events),
            ("POST", "/runs/{run}/cancel", self.cancel),
            ("POST", "/runs/{run}/approvals/{call}", self.answer_approval),
        ]
        running: list[tuple[str, str, Callable[..., Any]]] = [
            ("POST", "/runs", self.start_run),
            ("DELETE", "/runs/{run}", self.close_run),
            ("POST", "/runs/{run}/cells", self.run_cell),
            ("POST", "/runs/{run}/prompts", self.ask_agent),
            ("GET", "/runs/{run}/sessions", self.list_sessions),
            ("DELETE", "/runs/{run}/sessions/{session:path}", self.close_session),
            ("GET", "/runs/{run}/approvals", self.list_approvals),
        ]
        return viewing if self._kernel is None else viewing + running

    async def _read(self, query: Callable[[Records], T]) -> T:
        def read(path: Path) -> T:
            with read_journal(path) as records:
                return query(records)

        if self._journal is None:
            raise HTTPException(404, "There is no journal.")
        try:
            if self._kernel and (journal := lowlevel.runtime_of(self._kernel).bus.journal):
                await journal.flush()
            return await anyio.to_thread.run_sync(read, self._journal)
        except JournalError as error:
            raise HTTPException(404, str(error)) from None

    def _find(self, run: str) -> Run | None:
        try:
            return None if self._kernel is None else self._kernel.get_run(run)
        except KeyError:
            return None

    def _open(self, run: str) -> Run:
        if (found := self._find(run)) is None:
            raise HTTPException(404, f"No open run has the id {run!r}.")
        return found

    async def list_runs(self, limit: int = 200) -> Response:
        """The journal's runs, the newest first."""
        if self._journal is None or not await anyio.Path(self._journal).exists():
            return _json([])
        return _json(
            await self._read(
                lambda r: [viewer.run_row(r, run) for run in r.runs(limit=max(limit, 0))]
            )
        )

    async def get_timeline(self, run: str, after: int = 0) -> Response:
        """The starts and ends of a run's calls."""
        text = await self._read(
            lambda records: viewer.timeline(records, records.find_run(run), after)
        )
        return Response(text, media_type="application/json")

    async def get_call(self, run: str, call: str) -> Response:
        """One call, with its request and its result."""
        full = await self._read(
            lambda records: viewer.call_in_full(records, run, records.call(run, call))
        )
        return Response(dumps(full), media_type="application/json")

    async def search(self, run: str, text: str) -> Response:
        """The ids of the calls that hold this text."""
        return _json(await self._read(lambda records: records.search(run, text)))

    async def follow_events(
        self, run: str, last_event_id: Annotated[int, Header()] = 0
    ) -> Response:
        """A run's events after Last-Event-ID, as server-sent events, until it ends."""
        if (found := self._find(run)) is not None:
            events = found.events(after=last_event_id)

            async def batch() -> list[tuple[int, str]]:
                return [(each.seq, each.to_json()) for each in await events.batch()]
        else:
            id, cursor = (await self._read(lambda records: records.find_run(run))).id, last_event_id

            async def batch() -> list[tuple[int, str]]:
                nonlocal cursor
                while True:
                    running, lines = await self._read(
                        functools.partial(_page, run=id, after=cursor)
                    )
                    if lines or not running:
                        cursor = lines[-1][0] if lines else cursor
                        return lines
                    await anyio.sleep(_POLL_S)  # Another process is writing it.

        return StreamingResponse(_Stream(batch), media_type="text/event-stream")

    async def cancel(self, run: str) -> Response:
        """Cancel a run's open calls."""
        if (found := self._find(run)) is not None:
            found.cancel()
            return _json({})
        return await self._order(run, control.Order())

    async def answer_approval(self, run: str, call: str, approval: Approval) -> Response:
        """Answer the approval with this call id."""
        if (waiting := self._waiting.pop((run, call), None)) is not None:
            waiting[1](approval)
            return _json({})
        return await self._order(run, control.Order(call_id=call, approval=approval))

    async def _order(self, run: str, order: control.Order) -> Response:
        if not await self._read(
            lambda records: control.send(records.path, records.find_run(run).id, order)
        ):
            raise HTTPException(
                409, "Nothing in that run is waiting for this, or its host takes no orders."
            )
        return _json({})

    async def start_run(self, new: NewRun | None = None) -> Response:
        """Begin a run, which lasts until it is deleted."""
        assert self._kernel is not None
        return _json({"run": (await self._kernel.start_run(**dict(new or NewRun()))).id}, 201)

    async def close_run(self, run: str) -> Response:
        """End a run and its sessions. Its journal stays."""
        await self._open(run).aclose()
        return _json({})

    async def run_cell(self, run: str, cell: RunCell, wait: bool = True) -> Response:
        """Run a cell. Without `wait`, the reply is its call id."""
        return await self._call(run, cell, wait)

    async def ask_agent(self, run: str, prompt: AskAgent, wait: bool = True) -> Response:
        """Give an agent a turn in this run's conversation."""
        return await self._call(run, prompt, wait)

    async def list_sessions(self, run: str) -> Response:
        """A run's live sessions."""
        return await self._call(run, ListSessions())

    async def close_session(self, run: str, session: str) -> Response:
        """End one session."""
        return await self._call(run, CloseSession(session=session))

    async def list_approvals(self, run: str) -> Response:
        """The approvals that a run is waiting for."""
        waiting = self._waiting.items()
        return _json(
            [
                {"call_id": call, **dict(request)}
                for (id, call), (request, _) in waiting
                if id == run
            ]
        )

    async def _call(self, run: str, request: CallRequest[Any], wait: bool = True) -> Response:
        handle = self._open(run).start(request)  # The run owns it, so a client may drop and return.
        if not wait:
            return _json({"call_id": handle.call_id}, 202)
        try:
            return _json(
                {"call_id": handle.call_id, "status": "ok", "result": await handle.result()}
            )
        except CallError as error:
            fields = {"status": error.status, "error": str(error), "result": error.partial}
            return _json({"call_id": handle.call_id, **fields})


def _page(records: Records, run: str, after: int) -> tuple[bool, list[tuple[int, str]]]:
    running = records.find_run(run).status == "running"
    rows = itertools.islice(records.events(run, after=after), 1000)
    return running, [
        (e.seq, event_line(e.seq, e.time, run, e.call_id, e.type, json.loads(e.data))) for e in rows
    ]


class _Stream(AsyncIterator[str]):
    """Not a generator, which a client that goes away would leave unclosed."""

    def __init__(self, batch: Callable[[], Any]) -> None:
        self._batch = batch

    async def __anext__(self) -> str:
        if not (lines := await self._batch()):
            raise StopAsyncIteration
        return "".join(f"id: {seq}\ndata: {line}\n\n" for seq, line in lines)
