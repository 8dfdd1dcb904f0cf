"""Turns what a running cell asks for into calls and events."""

import time
from contextlib import AbstractContextManager
from typing import Any, Literal

import anyio
from pydantic import ValidationError

from cellbus.bus import CallStatus, encode
from cellbus.kernel import CallError, CallFailed, Context, ListHandlers, ReadClock, describe
from cellbus.plugins.contracts import CellCall, CellPrinted, Emitted, NarrowTools
from cellbus.sandbox import Cell, ProtocolError, Turn

from ._graphs import read_graph, run_graph
from ._requests import REQUESTS, value_of
from ._sessions import RunCells
from ._settings import CellSettings

Reply = dict[str, Any]
_EVENT_BYTES = 50  # What an emit counts for, beside its data.


class Bridge:
    """One cell's host, in the sandbox's sense."""

    def __init__(self, ctx: Context, session: str, cell: Cell, run: RunCells, muted: bool) -> None:
        self.muted = muted
        self._ctx, self.session, self._run = ctx, session, run
        self._settings: CellSettings = ctx.settings
        self._calls: list[CellCall | None] = []
        self._asked = 0
        self.turn = Turn(cell, self, self._settings.max_output_bytes)

    @property
    def calls(self) -> tuple[CellCall, ...]:
        return tuple(filter(None, self._calls))

    def move_on_after(self, seconds: float) -> AbstractContextManager[anyio.CancelScope]:
        return self._ctx.move_on_after(seconds)

    def busy(self) -> AbstractContextManager[None]:
        return self._ctx.busy()

    async def print(self, stream: Literal["stdout", "stderr"], text: str) -> None:
        if not self.muted:
            await self._ctx.publish(CellPrinted(session=self.session, stream=stream, text=text))

    async def ask(self, op: str, data: Any) -> Reply:
        try:
            if op in REQUESTS:
                return await self._call(op, data) if self._may_call(1) else {}
            match op, data:
                case "batch", {"op": str(each), "items": list(items)} if each in REQUESTS:
                    return await self._batch(each, items)
                case "graph", _:
                    return await self._graph(data)
                case "emit", {"name": name, "data": fields}:
                    return await self._emit(name, fields)
                case "now", None:
                    if not self._may_call(1):
                        return {}
                    return {"value": (await self._ctx.call(ReadClock())).isoformat()}
                case "tools", None:
                    if not self._may_call(1):
                        return {}
                    return {"value": await self._tools()}
        except CallError as error:
            return _failure(error)
        raise ProtocolError("a request that the host doesn't know")

    async def _tools(self) -> list[str]:
        handlers = await self._ctx.call(ListHandlers())
        names = [each.target for each in handlers if each.kind == "tool" and each.target]
        if any(each.kind == "toolset" for each in handlers):
            return list(await self._ctx.call(NarrowTools(names=tuple(names))))
        return names

    def _may_call(self, count: int) -> bool:
        self._asked += count
        if self._asked > (limit := self._settings.max_calls_per_cell):
            self.turn.stop("limit", f"The cell passed max_calls_per_cell ({limit}).")
        elif self._run.calls + count > (limit := self._settings.max_calls_per_run):
            self.turn.stop("limit", f"This run's cells passed max_calls_per_run ({limit}).")
        elif self.turn.status is None:
            self._run.calls += count
        return self.turn.status is None

    async def _emit(self, name: Any, data: Any) -> Reply:
        try:
            event = Emitted(session=self.session, name=name, data=data)
        except ValidationError as error:
            return {"error": f"Wrong arguments for emit. {describe(error)}", "status": "failed"}
        if self.turn.spend_output(_EVENT_BYTES + len(name) + len(repr(data))):
            await self._ctx.publish(event)
        return {"value": None}

    async def _batch(self, op: str, items: list[Any]) -> Reply:
        if len(items) > (limit := self._settings.max_batch):
            self.turn.stop("limit", f"A batch of {len(items)} is wider than max_batch ({limit}).")
        if not self._may_call(len(items)):
            return {}
        results: list[Reply] = [{}] * len(items)
        pending = enumerate(items)

        async def work() -> None:
            # All take from one iterator, so calls start in the batch's order on any scheduler.
            for index, item in pending:
                results[index] = await self._call(op, item)

        async with anyio.create_task_group() as tasks:
            for _ in range(min(len(items), self._settings.max_concurrent_calls)):
                tasks.start_soon(work)
        return {"results": results}

    async def _graph(self, given: Any) -> Reply:
        if isinstance(given, dict) and len(given) > (limit := self._settings.max_batch):
            self.turn.stop("limit", f"A graph of {len(given)} is larger than max_batch ({limit}).")
            return {}
        steps = read_graph(given)
        if not self._may_call(len(steps)):
            return {}
        wanted = {step.call["tool"] for step in steps.values() if step.op == "tool"}
        if wanted and (unknown := wanted - set(await self._tools())):
            raise CallFailed(f"Nothing was run. This cell has no tool {min(unknown)!r}.")
        outcomes = await run_graph(steps, self._call, self._settings.max_concurrent_calls)
        return {"value": encode(outcomes)}

    async def _call(self, op: str, item: Any) -> Reply:
        try:
            if not isinstance(item, dict):
                raise ValueError(f"each call is a dict, not a {type(item).__name__}")
            name, request = REQUESTS[op](item)
        except ValueError as error:
            problem = describe(error) if isinstance(error, ValidationError) else error
            return {"error": f"Malformed {op} call: {problem}.", "status": "failed"}
        place, began = len(self._calls), time.monotonic()
        self._calls.append(None)
        status: CallStatus = "cancelled"
        try:
            value = value_of(request, await self._ctx.call(request))
            status = "ok"
            return {"value": encode(value)}
        except CallError as error:
            status = error.status
            return _failure(error)
        finally:
            elapsed_s = time.monotonic() - began
            self._calls[place] = CellCall(kind=op, name=name, status=status, elapsed_s=elapsed_s)


def _failure(error: CallError) -> Reply:
    return {"error": str(error), "status": error.status}
