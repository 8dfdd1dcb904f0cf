"""The guard on a wallet that the user's own plugin supplies: read, simulate, confirm, execute."""

from fnmatch import fnmatchcase
from typing import Any

import attrs

from cellbus.bus import Message
from cellbus.kernel import CallError, Context, Denied, Plugin, Request
from cellbus.plugins.contracts import CallTool, ConfirmCall

__all__ = ["wallet"]

_TOOLS, _SIMULATE = "wallet_*", "wallet_simulate"


class WalletSettings(Message):
    agent: str = "do_crypto"


@attrs.define
class _Steps:
    """What one turn of the agent has done since the wallet last changed."""

    has_read: bool = False
    simulated: list[tuple[dict[str, Any], Any]] = attrs.Factory(list)


class _Turns(dict[str, _Steps]):
    """By the agent's call."""


def wallet(**settings: Any) -> Plugin:
    """Make the plugin that guards every tool named ``wallet_*``. docs/assistant.md has the rules."""
    plugin = Plugin("wallet", settings=WalletSettings)
    plugin.guard(CallTool)(in_order_only)
    return plugin.configure(**settings)


async def in_order_only(request: CallTool, ctx: Context) -> None:
    if not fnmatchcase(request.name, _TOOLS):
        return
    agent, above = ctx.settings.agent, ctx.ancestry
    executes = request.name != _SIMULATE and (
        ctx.effect != "read" or request.name == "wallet_execute"
    )
    is_agents = bool(above) and (above[-1].kind, above[-1].name) == ("agent", agent)
    if executes and (not is_agents or any(each.kind == "cell" for each in above)):
        raise Denied(f"Only the agent {agent!r} may call {request.name}, and never from a cell.")
    if not is_agents:
        return
    turns = ctx.for_run(_Turns)
    steps = turns.setdefault(above[-1].call_id, _Steps())
    if not executes:
        if request.name == _SIMULATE and not steps.has_read:
            raise Denied("Read the wallet first, then simulate.")

        def note(_: Request[Any], reply: Any, error: CallError | None, depth: object) -> None:
            if error is None and not depth and request.name == _SIMULATE:
                steps.simulated.append((request.arguments, reply))
            elif error is None and not depth:
                steps.has_read = True

        ctx.watch(note)
        return
    outcomes = [reply for arguments, reply in steps.simulated if arguments == request.arguments]
    if not outcomes:
        raise Denied(f"Read the wallet, then call {_SIMULATE} with exactly these arguments, first.")
    turns.clear()  # One simulation is good for one attempt, and makes every other stale.
    shown = {"transaction": request.arguments, "simulation": outcomes[-1]}
    await ctx.call(ConfirmCall(name=request.name, arguments=shown))
