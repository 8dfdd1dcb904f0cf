"""An isolated plugin's stand-in in the host. It trusts nothing that the guest says, and holds its grants."""

import contextlib
import fnmatch
import itertools
import logging
import math
import socket
from collections.abc import AsyncIterator
from typing import Any, Literal

import anyio
import anyio.abc
import attrs
from pydantic import ConfigDict

from cellbus.bus import Event, Message, encode, stated
from cellbus.kernel import (
    CallError,
    CallFailed,
    Context,
    Denied,
    Effect,
    Plugin,
    PluginError,
    Request,
)
from cellbus.plugins.contracts import CallTool
from cellbus.sandbox import Cell, Options, OutputOnlyHost, Pool, SandboxError, Turn, open_pool

from ..._config.settings import Grants
from ..classes import classes_named
from ..context import KERNELS_OWN, answer_of, event_of, request_of
from .link import Link

_CODE = "from cellbus._proxy.isolated.guest import main; main(*context)"
_FIRST_WAIT_S, _MAX_WAIT_S, _SETTLED_S, _FAREWELL_S = 0.1, 30, 60, 1


class GrantDenied(Event):
    """An isolated plugin tried something that it wasn't granted."""

    plugin: str
    reason: str


class _Offered(Message):
    type: str
    target: str | None
    effect: Effect
    about: dict[str, Any]


class _Manifest(Message):
    model_config = ConfigDict(extra="ignore")

    handlers: list[_Offered]
    hears: list[str]
    guards: list[str]


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, each) for each in patterns)


def isolated(
    name: str,
    origin: dict[str, Any],
    settings: dict[str, Any],
    grants: Grants,
    python: Any,
    timeout_s: float,
) -> Plugin:
    plugin = Plugin(name, start_timeout_s=timeout_s)
    fields = {"read": [*grants.read, *filter(None, [origin.get("path")])], "write": grants.write}
    options = Options.model_validate(
        fields
        | {"net": grants.net, "env": grants.env, "checkpoint": False, "grace_s": 0.2}
        | {"preload": ["cellbus._proxy.isolated.guest"]}
        | ({"python": python} if python else {})
    )

    @plugin.lifespan
    async def live(ctx: Context) -> AsyncIterator[None]:
        hidden = [ctx.journal] if ctx.journal else []
        async with (
            open_pool(options, hidden, spare=False) as pool,
            anyio.create_task_group() as tasks,
        ):
            proxy = _Proxy(name, encode([origin, settings]), grants, pool, ctx)
            await tasks.start(proxy.keep_alive)
            yield
            await proxy.say_goodbye()
            tasks.cancel_scope.cancel()

    return plugin


@attrs.define
class _Proxy:
    name: str
    arguments: Any
    grants: Grants
    pool: Pool
    ctx: Context
    _link: Link | None = None
    _socket: socket.socket | None = None
    _contexts: dict[int, Context] = attrs.Factory(dict)  # Of the calls that the guest is answering.
    _tickets: Any = attrs.Factory(itertools.count)
    _turn: Turn | None = None
    _started: Any = None
    _leaving: anyio.Event | None = None

    async def keep_alive(self, task_status: Any) -> None:
        self._started, wait_s = task_status.started, _FIRST_WAIT_S
        while True:
            began, why = anyio.current_time(), await self._live_once()
            if self._leaving is not None:
                return self._leaving.set()
            if self._started is not None:
                raise PluginError(why)
            wait_s = _FIRST_WAIT_S if anyio.current_time() - began > _SETTLED_S else wait_s
            logging.getLogger("cellbus").warning(
                "Plugin %r ended (%a). It restarts in %gs.", self.name, why, wait_s
            )
            await anyio.sleep(wait_s)
            wait_s = min(2 * wait_s, _MAX_WAIT_S)

    async def say_goodbye(self) -> None:
        """Give its lifespan a moment to clean up."""
        self._leaving = anyio.Event()
        if self._link is not None and self._socket is not None:
            with anyio.move_on_after(_FAREWELL_S), contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
                await self._leaving.wait()

    async def _live_once(self) -> str:
        """The guest is one endless cell, so it is confined, limited and cleaned up as any cell is."""
        turn, session = (
            Turn(Cell(_CODE, math.inf, context=self.arguments), OutputOnlyHost(self._log), 1 << 62),
            self.pool.new_session(),
        )
        self._turn = turn
        self._socket, session.link = socket.socketpair()
        link = Link.on(self._socket, lambda asked: self._answer(link, asked))

        async def serve() -> None:
            await link.serve()
            tasks.cancel_scope.deadline = anyio.current_time() + _FAREWELL_S

        try:
            with self._socket, session.link:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(serve)
                    try:
                        await session.run(turn)
                    except SandboxError as error:
                        turn.stop("crashed", str(error))
                    tasks.cancel_scope.cancel()
        finally:
            self._link = None
            with anyio.CancelScope(shield=True):
                await self.pool.close(session)
        lines = (turn.error or "It returned.").splitlines()
        return " ".join(
            line.strip(" |") for line in lines[-3:] if line[:2] != "  " or "Error" in line
        )

    async def _log(self, stream: Literal["stdout", "stderr"], text: str) -> None:
        if self._turn is not None:
            self._turn.output[stream].clear()  # It runs for ever, so its output can't be kept.
        logging.getLogger(f"cellbus.{self.name}").info("%a", text)

    async def _answer(self, link: Link, asked: dict[str, Any]) -> Any:
        if asked["op"] == "hello":
            return self._greet(link, _Manifest.model_validate(asked))
        ctx = self.ctx if asked["ticket"] is None else self._contexts[asked["ticket"]]
        if asked["op"] == "publish":
            name = str(asked["type"])
            if not _matches(name, self.grants.publish) or _matches(name, KERNELS_OWN):
                reason = f"Plugin {self.name!r} may not publish {name!r}. Add it to grants.publish."
                await ctx.publish(GrantDenied(plugin=self.name, reason=reason))
                raise Denied(reason)
            return await ctx.publish(event_of(name, asked["data"]))
        request = request_of(str(asked["type"]), asked["data"])
        try:
            if (refusal := self._refusal(request, ctx)) is not None:
                await ctx.publish(GrantDenied(plugin=self.name, reason=refusal))
                raise Denied(refusal)
            return {"reply": await ctx.call(request, timeout_s=asked["timeout_s"])}
        except CallError as error:
            return answer_of(error)

    def _greet(self, link: Link, manifest: _Manifest) -> None:
        offered, log = Plugin(self.name), logging.getLogger("cellbus")
        for name in manifest.guards:
            for cls in classes_named(Request, name):
                offered.guard(cls)(self._cannot_guard)
        for each in manifest.handlers:
            is_tool = each.type == CallTool.__type_name__ and each.target is not None
            classes = classes_named(Request, each.type)
            if not (is_tool or (_matches(each.type, self.grants.handle) and classes)):
                log.warning(
                    "Plugin %r doesn't get %a: the host must import it, and grants.handle name it.",
                    self.name,
                    each.type,
                )
                continue
            # With a way out of its process, its word that it only reads can't be checked.
            effect = (
                "external"
                if self.grants.net
                else "write"
                if self.grants.write and each.effect == "read"
                else each.effect
            )
            for cls in classes:
                offered.handle(cls, target=each.target, effect=effect, about=each.about)(
                    self._forwarder(each)
                )
        if manifest.hears and self.grants.hear:
            offered.subscribe(Event)(self._listener(set(manifest.hears)))
        self._link = link
        self.ctx.adopt(offered)
        if self._started is not None:
            self._started, started = None, self._started
            started()

    def _refusal(self, request: Request[Any], ctx: Context) -> str | None:
        traits = request.__traits__
        target = getattr(request, traits.target) if traits.target else None
        name = (
            request.__type_name__
            if target is None
            else f"{traits.kind or request.__type_name__}:{target}"
        )
        route = ctx._kernel._registry.find(request, target)
        if _matches(name, self.grants.call) or (route is not None and route.plugin is ctx._plugin):
            return None
        return f"Plugin {self.name!r} may not call {name!r}. Add it to grants.call."

    async def _cannot_guard(self, request: Any) -> None:
        raise Denied(f"Plugin {self.name!r} has a guard, which can't run isolated. So it refuses.")

    def _forwarder(self, offered: _Offered) -> Any:
        async def forward(request: Request[Any], ctx: Context) -> Any:
            where = {"type": offered.type, "target": offered.target, "call_id": ctx.call_id}
            answer = await self._tell(ctx, op="call", request=stated(request), **where)
            ctx.charge(answer["charges"])
            return answer["reply"]

        return forward

    def _listener(self, wanted: set[str]) -> Any:
        async def hear(event: Event, ctx: Context) -> None:
            names = [cls.__type_name__ for cls in type(event).__mro__ if issubclass(cls, Event)]
            if _matches(names[0], self.grants.hear) and not wanted.isdisjoint(names):
                await self._tell(ctx, op="hear", types=names, data=event)

        return hear

    async def _tell(self, ctx: Context, **fields: Any) -> Any:
        if self._link is None:
            raise CallFailed(f"Plugin {self.name!r} has crashed, and is restarting.")
        self._contexts[ticket := next(self._tickets)] = ctx
        try:
            return await self._link.ask(ticket=ticket, tags=ctx.tags, run_id=ctx.run_id, **fields)
        finally:
            del self._contexts[ticket]
