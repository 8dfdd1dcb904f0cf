"""Running one of a skill's scripts, confined, with the skill's folder readable."""

import contextlib
from pathlib import Path
from typing import Any

import anyio
import attrs

from cellbus.kernel import CallFailed, Context
from cellbus.sandbox import Cell, Options, ProtocolError, SandboxError, Turn, open_pool

_LAUNCH = """
import os, subprocess, sys
script, arguments, text = context
runner = {".py": [sys.executable], ".sh": ["bash"], ".js": ["node"]}.get(os.path.splitext(script)[1], [])
subprocess.run([*runner, script, *arguments], input=text.encode()).returncode
"""


@attrs.frozen
class _Host:
    """A script makes no calls, and its output is only collected."""

    ctx: Context

    async def print(self, stream: str, text: str) -> None:
        pass

    async def ask(self, op: str, data: Any) -> dict[str, Any]:
        raise ProtocolError("a request")

    def move_on_after(self, seconds: float) -> anyio.CancelScope:
        return self.ctx.move_on_after(seconds)

    def busy(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()


async def run_script(
    folder: Path, script: Path, arguments: list[str], text: str, ctx: Context
) -> dict[str, Any]:
    fields = {"read": [folder], "checkpoint": False} | (
        {"python": ctx.settings.python} if ctx.settings.python else {}
    )
    options = await ctx.run_in_thread(lambda: Options.model_validate(fields))
    cell = Cell(_LAUNCH, ctx.settings.script_limit_s, context=[str(script), arguments, text])
    turn = Turn(cell, _Host(ctx), options.max_output_bytes)
    async with open_pool(options, [ctx.journal] if ctx.journal else [], spare=False) as pool:
        try:
            await pool.new_session().run(turn)
        except SandboxError as error:
            turn.stop("crashed", str(error))
    output = {str(stream): "".join(pieces) for stream, pieces in turn.output.items()}
    if turn.status != "ok":
        raise CallFailed(f"{script.name} didn't run to its end. {turn.error}", partial=output)
    return {"exit_status": turn.value, **output}
