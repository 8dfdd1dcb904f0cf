"""Setting a recorded run going in a kernel."""

import contextlib
import difflib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

import anyio
import attrs
from pydantic import ValidationError

from cellbus.bus import CallRecord, JournalError, RunStarted, decode, encode
from cellbus.kernel import CallError, CallHandle, Divergence, Kernel, Plugin, Request, Run, describe
from cellbus.kernel._playback import Playback, Unloaded
from cellbus.kernel._recording import Part, Recording
from cellbus.kernel._run import status_of
from cellbus.plugins.agents import agents, from_settings

from .._config.loading import with_standard
from .._config.settings import Config
from .sources import RecordedRun
from .wording import AgentsWording

_GRANTS = ("read", "write", "net", "env", "unconfined")
# A recording is data. It may set limits that shape what cells do, but no grant and no code to load.
_FROM_THE_RECORDING = (
    "context",
    "max_calls_per_cell",
    "max_batch",
    "max_concurrent_calls",
    "max_displays",
    "max_display_bytes",
)

Watcher = Callable[[Run], Awaitable[object]]


class ReplayError(Exception):
    """A run can't be resumed or forked as it was asked. Nothing was run live."""


@attrs.frozen
class Outcome:
    """How a replay, a resumed run or a fork ended."""

    run_id: str
    status: str
    """ "ok", "failed", "cancelled" or "crashed", as of a run; or "diverged", or "paused" at a break."""
    result: Any = None
    error: str | None = None
    divergence: Divergence | None = None
    inexact: tuple[str, ...] = ()
    """Which sessions are not as they were, and why."""


def explain(divergence: Divergence) -> str:
    def lines(value: Any, indent: str = "") -> Iterator[str]:
        if not isinstance(value, (dict, list)):
            text = value if isinstance(value, str) else json.dumps(value)
            yield from (indent + line for line in text.split("\n"))
            return
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, (dict, list)) or (isinstance(item, str) and "\n" in item):
                yield f"{indent}{key}:"
                yield from lines(item, indent + "  ")
            else:
                yield f"{indent}{key}: {json.dumps(item, ensure_ascii=False)}"

    was, now = ([*lines(side)] if side else [] for side in (divergence.recorded, divergence.now))
    diff = [line[:400] for line in difflib.unified_diff(was, now, "recorded", "now", lineterm="")]
    place = " > ".join(divergence.place) or "the run"
    heading = f"The run diverged at call {divergence.call_id}, in {place}. {divergence.what}"
    return "\n".join([heading, *diff[:200], *["[the rest is cut]"] * (len(diff) > 200)])


def plugins_for(
    past: RecordedRun, config: Config, own: Sequence[Plugin], *, live: bool, current: bool = False
) -> list[Plugin]:
    recorded = past.settings("cells") or {}
    cells = (
        {} if current else {key: recorded[key] for key in _FROM_THE_RECORDING if key in recorded}
    )
    cells |= config.cells
    if not live:
        cells |= {"write": (), "net": False, "keep_files": None}
    cells["recorded_packages"] = recorded.get("packages", ())
    cells["installs_any"] = config.autonomy == "full"
    cells["had_grants"] = any(recorded.get(grant) for grant in _GRANTS)
    models = (
        call.reply
        for call in past.calls.values()
        if call.name == "default" and call.kind == "model"
    )
    model = config.model or next(
        (reply["model"] for reply in models if reply and reply.get("model")), None
    )
    if (then := past.settings("agents")) and all(plugin.name != "agents" for plugin in own):
        if current:  # One that was defined in the host's code can't be found from here.
            now = decode(encode(agents(**config.agents).settings))
            then = now | {"definitions": then["definitions"] | now["definitions"]}
        own = [*own, from_settings(**then)]
    changes = {"cells": cells, "model": model, "remote": config.remote if live else {}}
    everything = with_standard(config.model_copy(update=changes), own, extensions=live)
    if live:
        if missing := past.inputs.get("settings", {}).keys() - {
            *_IMPLIED,
            *(p.name for p in everything),
        }:
            raise ReplayError(
                f"To go on, this run needs its plugins again (--plugin): {', '.join(missing)}."
            )
        return everything
    return [
        _for_replay(plugin)
        for plugin in everything
        if plugin.name != "remote" and (_reruns(plugin) or _is_needed(plugin, everything))
    ]


_IMPLIED = ("kernel", "terminal", "web-approvals", "otel", "remote", "watcher", "schedule-news")


def _reruns(plugin: Plugin) -> bool:
    return any(handler.replay == "rerun" for handler in plugin._handlers.values())


def _is_needed(plugin: Plugin, everything: Sequence[Plugin]) -> bool:
    return any(plugin.name in other.needs for other in everything) or bool(plugin._subscribers)


def _for_replay(plugin: Plugin) -> Plugin:
    """Without any handler that could have an effect, so that no mistake can make a live call."""
    clone = plugin.configure()
    clone._handlers = {key: each for key, each in clone._handlers.items() if each.replay == "rerun"}
    return clone


@attrs.define
class Player:
    kernel: Kernel
    past: RecordedRun
    run: Run = attrs.field(init=False)
    playback: Playback = attrs.field(init=False)
    _roots: list[CallHandle[Any]] = attrs.Factory(list)

    def request_class(self, record: CallRecord) -> type[Request[Any]] | None:
        classes = (cls for cls, _ in self.kernel._registry.routes)
        return next((cls for cls in classes if cls.__type_name__ == record.request_type), None)

    def recording(self, *, live: bool) -> Recording:
        routes = self.kernel._registry.routes.items()
        reruns = {
            (cls.__type_name__, target)
            for (cls, target), r in routes
            if r.handler.replay == "rerun"
        }

        def can_rerun(record: CallRecord) -> bool:
            return bool({(record.request_type, record.name), (record.request_type, None)} & reruns)

        ours = frozenset(
            target for (_, target), r in routes if r.plugin.definition.name == "agents"
        )
        reopen = live and self.past.run.status != "ok"
        return Recording(self.past.calls, can_rerun, AgentsWording(ours), reopen=reopen)

    def begin(self, recording: Recording, *, live: bool, **options: Any) -> None:
        inputs, id = self.past.inputs, self.past.run.id
        started = RunStarted.model_validate({key: inputs[key] for key in RunStarted.model_fields})
        self.run = Run(self.kernel, started, id, inputs["root"], self.past.last_seq if live else 0)
        door = self.run._door
        self.playback = door.playback = Playback(door, recording, live, **options)
        door.silent = live
        if not live:
            self.kernel._bus.post(started, door.feed)

    async def play(self, edits: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        """`edits` replace fields of the run's own requests, by call."""

        def start_root(part: Part) -> None:
            record, request = part.record, Unloaded()
            if (cls := self.request_class(record)) is not None:
                try:
                    fields = decode(record.request) | dict((edits or {}).get(part.id, {}))
                    request = cls.model_validate(fields, strict=False)  # type: ignore[assignment]
                except ValidationError as error:
                    raise JournalError(f"Call {part.id} can't be read. {describe(error)}") from None
            root = self.run._door.root
            self._roots.append(
                self.run._start(root, request, None, record.timeout_s, record.budget, part=part)
            )

        await self.playback.play(start_root)

    async def result(self) -> Any:
        """Wait for the run's own calls, and give the reply or raise the error of the last."""
        for handle in self._roots[:-1]:
            try:
                await handle.result()
            except CallError:
                continue
        return await self._roots[-1].result() if self._roots else None

    def outcome(self, status: str, result: Any = None, error: str | None = None) -> Outcome:
        playback = self.playback
        if playback.divergence is not None:
            status, result, error = "diverged", None, explain(playback.divergence)
        return Outcome(
            self.run.id, status, result, error, playback.divergence, tuple(playback.inexact)
        )


@contextlib.asynccontextmanager
async def watched(run: Run, watch: Watcher | None) -> AsyncIterator[None]:
    raised = None
    async with anyio.create_task_group() as tasks:
        if watch is not None:
            await tasks.start(_start_watching, watch, run)
        try:
            yield
        except BaseException as error:
            raised = error  # Raised below, or the task group would wrap it in a group.
        await run._close(status_of(raised))
    if raised is not None:
        raise raised


async def _start_watching(watch: Watcher, run: Run, task_status: Any) -> None:
    task_status.started()
    await watch(run)
