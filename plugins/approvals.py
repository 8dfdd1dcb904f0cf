"""Autonomy: which effects go ahead, which are put to a person, and which are refused."""

from typing import Any

from pydantic import PositiveFloat

from cellbus.bus import Message
from cellbus.kernel import CallTimeout, Context, Denied, NoHandler, Plugin
from cellbus.plugins.contracts import Autonomy, CallTool, ReadAutonomy, RequestApproval

__all__ = ["approvals"]


class ApprovalSettings(Message):
    autonomy: Autonomy = "supervised"
    expire_s: PositiveFloat = 900
    """How long a question waits for its answer."""


def approvals(**settings: Any) -> Plugin:
    """Make the plugin that guards every tool that writes or has an external effect."""
    plugin = Plugin("approvals", settings=ApprovalSettings)
    plugin.handle(ReadAutonomy, effect="read")(read_autonomy)
    plugin.guard(CallTool)(ask_first)
    return plugin.configure(**settings)


async def read_autonomy(request: ReadAutonomy, ctx: Context) -> Autonomy:
    settings: ApprovalSettings = ctx.settings
    return settings.autonomy


async def ask_first(request: CallTool, ctx: Context) -> None:
    settings: ApprovalSettings = ctx.settings
    if ctx.effect == "read" or settings.autonomy == "full":
        return
    if settings.autonomy == "read-only":
        raise Denied(f"{request.name} is not a reading tool, and --autonomy is read-only.")
    always: set[str] = ctx.for_run(set)
    if request.name in always:
        return
    question = RequestApproval(
        name=request.name,
        arguments=request.arguments,
        effect=ctx.effect,
        asked_by=tuple(f"{above.kind} {above.name}" for above in ctx.ancestry),
    )
    try:
        approval = await ctx.call(question, timeout_s=settings.expire_s)
    except (NoHandler, CallTimeout) as error:
        why = "no one is there to ask" if isinstance(error, NoHandler) else "no answer came in time"
        advice = "To allow it without asking, use --autonomy full."
        raise Denied(f"{request.name} needs approval, and {why}. {advice}") from None
    if approval.decision == "no":
        raise Denied(f"The user refused {request.name}. {approval.reason}".strip())
    if approval.decision == "always":
        always.add(request.name)
