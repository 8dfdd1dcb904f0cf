"""Setting a recorded run going in a kernel."""

import contextlib
import difflib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

import anyio
import attrs
from pydantic import ValidationError

from cellbus.bus import (
    CallRecord,
    JournalError,
    MessageNames,
    Namesakes,
    RunStarted,
    decode,
    encode,
    status_of,
)
from cellbus.kernel import (
    CallError,
    CallHandle,
    Divergence,
    Kernel,
    Plugin,
    Request,
    Run,
    describe,
    lowlevel,
)
from cellbus.plugins.agents import agents, from_settings

from .._config.loading import PluginSet, with_standard
from .._config.model import Config
from .._config.standard import bookkeeping_kinds
from .playback import Playback, Unloaded
from .recording import Part, Recording
from .sources import RecordedRun
from .wording import OwnWording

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
) -> PluginSet:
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
        loaded = {*_IMPLIED, *(plugin.name for plugin in everything)}
        if missing := past.inputs.get("settings", {}).keys() - loaded:
            raise ReplayError(
                f"To go on, this run needs its plugins again (--plugin): {', '.join(missing)}."
            )
        return everything
    wanted = (each for each in everything if _reruns(each) or _is_needed(each, everything))
    return PluginSet([_for_replay(plugin) for plugin in wanted if plugin.name != "remote"])


_IMPLIED = ("kernel", "terminal", "web-approvals", "otel", "remote", "watcher", "schedule-news")


def _reruns(plugin: Plugin) -> bool:
    return any(each.replay == "rerun" for each in lowlevel.definition_of(plugin).handlers.values())


def _is_needed(plugin: Plugin, everything: PluginSet) -> bool:
    listens = bool(lowlevel.definition_of(plugin).subscribers)
    return listens or any(plugin.name in other.needs for other in everything)


def _for_replay(plugin: Plugin) -> Plugin:
    """Without any handler that could have an effect, so that no mistake can make a live call."""
    own = lowlevel.definition_of(clone := plugin.configure())
    own.handlers = {key: each for key, each in own.handlers.items() if each.replay == "rerun"}
    return clone


@attrs.define
class Player:
    kernel: Kernel
    past: RecordedRun
    run: Run = attrs.field(init=False)
    playback: Playback = attrs.field(init=False)
    _roots: list[CallHandle[Any]] = attrs.Factory(list)

    def request_class(self, record: CallRecord) -> type[Request[Any]] | None:
        """That of the plugin that answered it. Raise `ReplayError` if namesakes leave a doubt."""
        routes = lowlevel.runtime_of(self.kernel).registry.routes.items()
        alike = [(cls, to) for (cls, _), to in routes if cls.__type_name__ == record.request_type]
        own = [cls for cls, route in alike if route.plugin.name == record.plugin]
        was_loaded = self.past.inputs.get("settings", {})
        others = [cls for cls, _ in alike]
        if record.plugin is not None:
            # A plugin that was there beside it may share its class, as all tools do. But if that
            # one is all that is left, its class may as well be a namesake.
            shared = {cls for cls, route in alike if route.plugin.name not in was_loaded}
            others = [
                cls for cls in others if cls in shared or cls.__module__.startswith("cellbus.")
            ]
        try:
            return next(iter(MessageNames(own or others).versions(record.request_type)), None)
        except Namesakes as doubt:
            raise ReplayError(f"Call {record.call_id} can't be made again. {doubt}") from None

    def recording(self, *, live: bool) -> Recording:
        routes = lowlevel.runtime_of(self.kernel).registry.routes.items()
        reruns = {
            (cls.__type_name__, target): route.plugin.name
            for (cls, target), route in routes
            if route.handler.replay == "rerun"
        }

        def can_rerun(record: CallRecord) -> bool:
            addresses = (record.request_type, record.name), (record.request_type, None)
            return not reruns.keys().isdisjoint(addresses)

        ours = frozenset(target for (_, target), plugin in reruns.items() if plugin == "agents")
        reopen = live and self.past.run.status != "ok"
        wording = OwnWording(ours, bookkeeping_kinds())
        recording = Recording(self.past.calls, can_rerun, wording, reopen=reopen)
        for part in recording.parts.values():  # A doubt is raised before anything has begun.
            if part.parent is None and (part.reruns or (live and part.reopened)):
                self.request_class(part.record)
        return recording

    def begin(self, recording: Recording, *, live: bool, **options: Any) -> None:
        inputs, seq = self.past.inputs, self.past.last_seq if live else 0
        started = RunStarted.model_validate({key: inputs[key] for key in RunStarted.model_fields})
        self.run = lowlevel.recorded_run(
            self.kernel, started, self.past.run.id, inputs["root"], seq
        )
        door = lowlevel.door_of(self.run)
        self.playback = door.recorder = Playback(door.recorder, recording, live, **options)
        self.playback.post_of_the_run(started, None)

    async def play(self, edits: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        """`edits` replace fields of the run's own requests, by call."""

        def start_root(part: Part) -> None:
            record, request, cls = part.record, Unloaded(), None
            with contextlib.suppress(ReplayError):  # Then the journal answers for it.
                cls = self.request_class(record)
            if cls is not None:
                try:
                    fields = decode(record.request) | dict((edits or {}).get(part.id, {}))
                    request = cls.model_validate(fields, strict=False)  # type: ignore[assignment]
                except ValidationError as error:
                    raise JournalError(f"Call {part.id} can't be read. {describe(error)}") from None
            body = self.playback.body_of(request)._replace(digest=record.digest)
            limits = record.timeout_s, record.budget
            self._roots.append(lowlevel.start_recorded_call(self.run, request, body, *limits))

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


def has_gone_live(run: Run) -> bool:
    recorder = lowlevel.door_of(run).recorder
    return isinstance(recorder, Playback) and recorder.is_live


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
        await lowlevel.close_run(run, status_of(raised))
    if raised is not None:
        raise raised


async def _start_watching(watch: Watcher, run: Run, task_status: Any) -> None:
    task_status.started()
    await watch(run)
