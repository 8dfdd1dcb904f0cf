"""The host's handle on a zygote."""

import contextlib
import os
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import anyio
import anyio.abc
import attrs

from ._frames import Frames, SandboxError
from ._options import Options
from ._output import Pipes
from ._supervisor import Supervisor

_START_TIMEOUT_S = 120  # Preloading a large library from a cold disk takes a while.
_EXIT_TIMEOUT_S = 3
_MAX_LANDLOCK_ABI = 6  # The newest whose features are used.


def _environment(options: Options) -> dict[str, str]:
    """Of the host's only what was granted, so no other secret can be in a worker's memory."""
    return {
        "PATH": f"{Path(options.python).parent}:/usr/local/bin:/usr/bin:/bin",
        "LANG": "C.UTF-8",
        "PYTHONHASHSEED": "0",
        **{name: os.environ[name] for name in options.env if name in os.environ},
    }


@attrs.define
class Zygote:
    _process: anyio.abc.Process
    _control: Frames

    @classmethod
    async def start(cls, options: Options, hidden: Sequence[Path]) -> Self:
        python, boot = options.python, Path(__file__).with_name("_child") / "boot.py"
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as unless_started, anyio.CancelScope(shield=True):
            unless_started.enter_context(ours)
            try:
                process = await anyio.open_process(
                    [python, boot, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    cwd="/",
                    env=_environment(options),
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C at a terminal is for the host alone.
                )
            except OSError as error:
                raise SandboxError(f"Can't run {python}: {error.strerror}.") from error
            unless_started.pop_all()
        zygote = cls(process, Frames(ours))
        try:
            await zygote._greet(options, hidden)
        except BaseException:
            await zygote.aclose()
            raise
        return zygote

    async def _greet(self, options: Options, hidden: Sequence[Path]) -> None:
        temp = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")  # noqa: ASYNC240
        extra = {
            "max_frame_bytes": options.max_frame_bytes,
            "temp": temp,
            "hidden": [str(path) for path in hidden],
            "max_abi": _MAX_LANDLOCK_ABI,
        }
        self._control.post(options.model_dump(mode="json", include={*Options.model_fields}) | extra)
        with anyio.move_on_after(_START_TIMEOUT_S):
            await self._control.flush()
            if await self._control.receive() is not None:
                return
            assert self._process.stderr is not None
            said = b"".join([chunk async for chunk in self._process.stderr])
            lines = said.decode(errors="replace").strip().splitlines()
            cause = lines[-1] if lines else f"Python exited with {await self._process.wait()}."
            raise SandboxError(f"No worker can start. {cause}")
        raise SandboxError(f"No worker can start. Python was not ready in {_START_TIMEOUT_S}s.")

    async def fork_supervisor(self) -> Supervisor:
        """Raise `ConnectionError` if the zygote has died."""
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as unless_sent:
            unless_sent.enter_context(ours)
            pipes = unless_sent.enter_context(contextlib.closing(Pipes()))
            while True:
                try:
                    socket.send_fds(
                        self._control.socket, [b"f"], [theirs.fileno(), *pipes.write_ends]
                    )
                    break
                except BlockingIOError:
                    await anyio.wait_writable(self._control.socket)
            unless_sent.pop_all()
        pipes.close_write_ends()
        return Supervisor(Frames(ours), pipes)

    async def aclose(self) -> None:
        self._control.close()
        with anyio.CancelScope(shield=True):
            with anyio.move_on_after(_EXIT_TIMEOUT_S):
                await self._process.wait()
            if self._process.returncode is None:
                self._process.kill()
            await self._process.aclose()
