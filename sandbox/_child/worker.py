"""The process in which a session's cells run."""

from __future__ import annotations

import contextlib
import inspect
import io
import os
import random
import sys
import types
from typing import Any

from .awaiting import Loop
from .channel import Channel
from .names import Answered, Names
from .source import Sources, printable
from .values import Encoder, TooLarge, decode

_SCALARS = (int, float, bool, str, bytes)
_CONTAINERS = (list, dict, set, bytearray, tuple)


def main(fds: list[int], options: dict[str, Any], folder: str) -> None:
    os.setsid()
    os.chdir(folder)
    os.environ.update(HOME=folder, TMPDIR=folder)
    sys.argv = [""]
    worker = Worker(options)
    worker.connect(fds)
    worker.serve()


class Worker:
    channel: Channel

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        # Cells run as `__main__`, so that what they define can be pickled.
        self._module = types.ModuleType("__main__")
        self._boot, sys.modules["__main__"] = sys.modules["__main__"], self._module
        self._names = Names(self._ask, self._variables)
        self._sources = Sources()
        self._known: dict[str, object] = {}
        self._loop: Loop | None = None
        self._streams: dict[str, io.TextIOWrapper] = {}

    def connect(self, fds: list[int]) -> None:
        frames, interrupts, stdout, stderr = fds
        for source, target in ((stdout, 1), (stderr, 2)):
            os.dup2(source, target)
            os.close(source)
        for fd in (frames, interrupts):
            os.set_inheritable(fd, False)
        self.channel = Channel(frames, interrupts, self._options)
        self.channel.send(self.channel.pack({"type": "ready"}))

    def serve(self) -> None:
        while True:
            self._tidy()  # Here the host is still busy with the last result, so it costs no time.
            done = self._run(self.channel.next_cell())
            self._flush()
            if self.channel.is_forked():  # The cell forked, and this is its child, come to the end.
                os._exit(int(done["status"] != "ok"))
            try:
                packed = self.channel.pack(done)
            except TooLarge as error:
                packed = self.channel.pack({**done, **_limit(str(error))})
            self.channel.send(packed)

    def _run(self, cell: dict[str, Any]) -> dict[str, Any]:
        if "seed" in cell:
            random.seed(cell["seed"])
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
        except TooLarge as error:
            outcome = _limit(str(error))
        except BaseException as error:
            outcome = {"status": "error", "error": self._sources.explain(error)}
        after = self._known = self._fingerprints()
        changed = [
            printable(name) for name in {**before, **after} if before.get(name) != after.get(name)
        ]
        return {"type": "done", "cell": cell["cell"], "changed": sorted(changed), **outcome}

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
            if any(part.co_flags & inspect.CO_COROUTINE for part in parts):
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
            if part.co_flags & inspect.CO_COROUTINE:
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
        given = self._names.table
        return {
            name: value
            for name, value in vars(self._module).copy().items()
            if name not in given and type(name) is str and name[:2] != "__"
        }

    def _fingerprints(self) -> dict[str, object]:
        """Enough to tell a variable that was rebound or resized, without keeping its value alive."""
        return {name: _fingerprint(value) for name, value in self._variables().items()}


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
