"""The process in which a session's cells run."""

from __future__ import annotations

import contextlib
import io
import linecache
import os
import random
import socket
import sys
import tempfile
import types
from typing import Any

from . import denials, limits, line, processes, wire
from .awaiting import Loop
from .channel import Channel, Interrupted
from .checkpoint import Awakening, Checkpoints
from .confine import Confinement
from .names import Answered, Names
from .source import Sources, printable
from .values import Encoder, TooLarge, decode
from .written import Written

_COROUTINE = 0x80  # From inspect, which is slow to import.
_SCALARS = (int, float, bool, str, bytes)
_CONTAINERS = (list, dict, set, bytearray, tuple)


def main(
    fds: list[int], options: dict[str, Any], confinement: Confinement | None, folder: str
) -> None:
    frames, interrupts, stdout, stderr, line_fd, *links = fds
    if links:
        os.environ["CELLBUS_LINK"] = str(links[0])
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    for fd in (frames, interrupts, line_fd):
        os.set_inheritable(fd, False)
    to_supervisor = socket.socket(fileno=line_fd)
    os.setsid()
    os.chdir(folder)
    os.environ.update(HOME=folder, TMPDIR=folder)
    sys.argv, tempfile.tempdir = [""], None
    limits.apply(options)
    checkpoints = None
    if processes.LINUX:
        checkpoints = Checkpoints(to_supervisor, processes.open_own_files(os.getpid()), options)
    if confinement is not None:
        try:
            listener = confinement.enter(folder)
        except OSError as error:
            print(
                f"It can't be confined ({error}). To do without, pass --unconfined.",
                file=sys.stderr,
            )
            os._exit(1)
        line.send(to_supervisor, line.LISTENER, fd=listener)
        os.close(listener)
    Worker(options, folder, checkpoints).serve(Awakening([frames, interrupts], []))


def warm_up() -> None:
    """Do in the zygote, once and in shared pages, the set-up that a first cell would cause."""
    sources = Sources()
    for code in sources.compile("x = {'a': [1.5]}\nx", "<warm-up>", 1):
        wire.pack({"value": Encoder(100, lenient=True).encode(eval(code, {"x": 1}))})
    del linecache.cache["<warm-up>"]


class Worker:
    channel: Channel

    def __init__(
        self, options: dict[str, Any], folder: str, checkpoints: Checkpoints | None
    ) -> None:
        self._options, self._checkpoints = options, checkpoints
        # Cells run as `__main__`, so that what they define can be pickled.
        self._module = types.ModuleType("__main__")
        self._boot, sys.modules["__main__"] = sys.modules["__main__"], self._module
        self._names = Names(self._ask, self._variables)
        self._sources, self._written = Sources(), Written(folder)
        self._given = {*vars(self._module), *self._names.table, "__builtins__"}
        self._known: dict[str, object] = {}
        self._loop: Loop | None = None
        self._streams: dict[str, io.TextIOWrapper] = {}
        self._last_cell = 0
        self._standard = [os.dup(fd) for fd in (0, 1, 2)]

    def serve(self, awakening: Awakening) -> None:
        """Serve the host and, each time that this process turns out to be a twin, serve it anew."""
        while True:
            frames, interrupts = awakening.fds
            self.channel = Channel(frames, interrupts, self._options)
            ready = {"type": "ready", "after": self._last_cell, "lost": awakening.lost}
            self.channel.send(self.channel.pack(ready))
            woken = self._checkpoint() if self._last_cell else None
            while woken is None:
                woken = self._take_turn()
            self.channel.forget()
            awakening = woken

    def _take_turn(self) -> Awakening | None:
        self._tidy()  # Here the host is still busy with the last result, so it costs no time.
        done = self._run(self.channel.next_cell())
        self._flush()
        if self.channel.is_forked():  # The cell forked, and this is its child, come to the end.
            os._exit(int(done["status"] != "ok"))
        self._last_cell = done["cell"]
        limit, done["unsaved"] = done.pop("limit", None), "checkpoints need Linux"
        if self._checkpoints is not None:
            done["unsaved"] = self._checkpoints.review(self._last_cell, limit == "max_memory_bytes")
        try:
            packed = self.channel.pack(done)
        except TooLarge as error:
            packed = self.channel.pack({**done, **_limit(str(error))})
        self.channel.send(packed)
        for fd, original in enumerate(
            self._standard
        ):  # The cell may have closed or redirected them.
            os.dup2(original, fd)
        return None if done["unsaved"] else self._checkpoint()

    def _checkpoint(self) -> Awakening | None:
        assert self._checkpoints is not None
        keep = [*self._standard, *(self._loop.descriptors if self._loop else ())]
        return self._checkpoints.take(self._last_cell, self.channel.descriptors, keep)

    def _run(self, cell: dict[str, Any]) -> dict[str, Any]:
        if "seed" in cell:
            random.seed(cell["seed"])
            if "numpy.random" in sys.modules:  # Preloaded, so every session would draw alike.
                sys.modules["numpy.random"].seed(cell["seed"] % (1 << 32))
        if "context" in cell:
            vars(self._module)["context"] = self._names.table["context"] = decode(cell["context"])
        channel, before = self.channel, self._known
        channel.cell = cell["cell"]
        try:
            try:
                channel.interruptible = True
                channel.raise_if_stopped()
                outcome = self._evaluate(cell)
            finally:
                channel.interruptible = False
        except Interrupted as error:
            outcome = {"status": "error", "error": self._sources.where(error) or None}
        except TooLarge as error:
            outcome = _limit(str(error))
        except BaseException as error:
            outcome = self._failure(error)
        after = self._known = self._fingerprints()
        changed = [
            printable(name) for name in {**before, **after} if before.get(name) != after.get(name)
        ]
        done = {"type": "done", "cell": cell["cell"], "changed": sorted(changed), **outcome}
        if written := self._written.since_last_asked():
            done["files"] = written
        return done

    def _failure(self, error: BaseException) -> dict[str, Any]:
        text, hint = self._sources.explain(error), None
        with contextlib.suppress(Exception):  # The cell may have put anything in the error.
            if limit := denials.limit(error):
                passed = f"The cell passed {limit} ({self._options[limit]})."
                return {**_limit(f"{passed}\n{text}"), "limit": limit}
            hint = denials.hint(error, self._options)
        return {"status": "error", "error": printable(f"{text}\n{hint}") if hint else text}

    def _tidy(self) -> None:
        """Put back what the last cell may have overwritten."""
        self.channel.listen()
        self._names.answers.clear()
        vars(self._module).update(self._names.table)
        for name, fd in (("stdout", 1), ("stderr", 2)):
            if name not in self._streams or _is_closed(self._streams[name]):
                with contextlib.suppress(OSError):
                    self._streams[name] = open(  # noqa: SIM115
                        fd, "w", 1, "utf-8", "backslashreplace", closefd=False
                    )
                    setattr(sys, name, self._streams[name])
                    setattr(sys, f"__{name}__", self._streams[name])

    def _evaluate(self, cell: dict[str, Any]) -> dict[str, Any]:
        value, answers = None, self._names.answers
        try:
            parts = self._sources.compile(cell["code"], cell["filename"], cell["first_line"])
            if any(part.co_flags & _COROUTINE for part in parts):
                self._loop = self._loop or Loop()
                value = self._loop.run(self._evaluate_async(parts), self.channel)
            else:
                for part in parts:
                    value = eval(part, vars(self._module))
        except Answered:
            pass
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise
            answers.append(None)
        encoder = Encoder(self._options["max_value_bytes"], lenient=True)
        if answers:
            return {"status": "ok", "answered": True, "value": encoder.encode(answers[0])}
        return {"status": "ok", "value": encoder.encode(value)}

    async def _evaluate_async(self, parts: list[types.CodeType]) -> Any:
        for part in parts:
            value = eval(part, vars(self._module))
            if part.co_flags & _COROUTINE:
                value = await value
        return value

    def _ask(self, op: str, data: Any) -> Any:
        encoded = Encoder(self._options["max_value_bytes"]).encode(data)
        self._flush()  # What was printed before a call is announced before it.
        return self.channel.ask(op, encoded)

    def _flush(self) -> None:
        for stream in self._streams.values():
            try:  # noqa: SIM105
                stream.flush()
            except (OSError, ValueError):
                pass

    def _variables(self) -> dict[str, Any]:
        variables = vars(self._module).copy()
        return {name: variables[name] for name in self._own_names(variables)}

    def _own_names(self, variables: dict[str, Any]) -> list[str]:
        names = variables.keys() - self._given
        return [name for name in names if type(name) is str and name[:2] != "__"]

    def _fingerprints(self) -> dict[str, object]:
        """Enough to tell a variable that was rebound or resized, without keeping its value alive."""
        variables = vars(self._module).copy()
        return {name: _fingerprint(variables[name]) for name in self._own_names(variables)}


def _fingerprint(value: Any) -> object:
    kind = type(value)
    if kind in _SCALARS:
        return kind, hash(value), value == -1  # -1 and -2 have one hash.
    return id(value), len(value) if kind in _CONTAINERS else None


def _is_closed(stream: io.TextIOWrapper) -> bool:
    try:
        return stream.closed
    except ValueError:  # The cell detached its buffer.
        return True


def _limit(message: str) -> dict[str, Any]:
    return {"status": "limit", "error": message, "value": None, "answered": False}
