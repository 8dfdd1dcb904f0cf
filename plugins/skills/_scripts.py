"""Running one of a skill's scripts, confined, with the skill's folder readable."""

from pathlib import Path
from typing import Any

from cellbus.kernel import CallFailed, Context
from cellbus.sandbox import Options, open_pool, run_command

_RUNNERS = {".py": [""], ".sh": ["bash"], ".js": ["node"]}


async def run_script(
    folder: Path, script: Path, arguments: list[str], text: str, ctx: Context
) -> dict[str, Any]:
    fields = {"read": [folder], "checkpoint": False} | (
        {"python": ctx.settings.python} if ctx.settings.python else {}
    )
    options = await ctx.run_in_thread(lambda: Options.model_validate(fields))
    command = [*_RUNNERS.get(script.suffix, ()), str(script), *arguments]
    async with open_pool(options, [ctx.journal] if ctx.journal else [], spare=False) as pool:
        done = await run_command(pool, command, ctx.settings.script_limit_s, stdin=text)
    output = {"stdout": done.stdout, "stderr": done.stderr}
    if done.exit_status is None:
        raise CallFailed(f"{script.name} didn't run to its end. {done.problem}", partial=output)
    return {"exit_status": done.exit_status, **output}
