"""Autonomy: which effects go ahead, which are put to a person, and which are refused."""

from typing import Any, ClassVar

from pydantic import PositiveFloat

from cellbus.bus import Message
from cellbus.kernel import CallTimeout, Context, Denied, NoHandler, Plugin
from cellbus.plugins.contracts import Autonomy, CallTool, ConfirmCall, ReadAutonomy, RequestApproval

__all__ = ["approvals"]


class ApprovalSettings(Message):
    hidden_keys: ClassVar = ("autonomy",)

    autonomy: Autonomy = "supervised"
    expire_s: PositiveFloat = 900
    """How long a question waits for its answer."""


class _AllowedTools(set[str]):
    pass


class _ConfirmedCalls(set[str]):
    pass


def approvals(**settings: Any) -> Plugin:
    """Make the plugin that guards every tool that writes or has an external effect."""
    plugin = Plugin("approvals", settings=ApprovalSettings)
    plugin.handle(ReadAutonomy, effect="read")(read_autonomy)
    plugin.handle(ConfirmCall, effect="read")(confirm_call)
    plugin.guard(CallTool)(ask_first)
    return plugin.configure(**settings)


async def read_autonomy(request: ReadAutonomy, ctx: Context) -> Autonomy:
    settings: ApprovalSettings = ctx.settings
    return settings.autonomy


async def confirm_call(request: ConfirmCall, ctx: Context) -> None:
    *above, guarded = ctx.ancestry
    question = RequestApproval(
        name=request.name,
        arguments=request.arguments,
        asked_by=tuple(f"{each.kind} {each.name}" for each in above),
        once_only=True,
    )
    await _ask(question, "It always needs a person, so use `cellbus chat`.", ctx)
    ctx.for_run(_ConfirmedCalls).add(guarded.call_id)


async def ask_first(request: CallTool, ctx: Context) -> None:
    if ctx.effect == "read" or ctx.settings.autonomy == "full":
        return
    if request.name in ctx.for_run(_AllowedTools) or ctx.call_id in ctx.for_run(_ConfirmedCalls):
        return
    question = RequestApproval(
        name=request.name,
        arguments=request.arguments,
        effect=ctx.effect,
        asked_by=tuple(f"{above.kind} {above.name}" for above in ctx.ancestry),
    )
    if await _ask(question, "To allow it without asking, use --autonomy full.", ctx) == "always":
        ctx.for_run(_AllowedTools).add(request.name)


async def _ask(question: RequestApproval, advice: str, ctx: Context) -> str:
    settings: ApprovalSettings = ctx.settings
    if settings.autonomy == "read-only":
        raise Denied(f"{question.name} is not a reading tool, and --autonomy is read-only.")
    try:
        approval = await ctx.call(question, timeout_s=settings.expire_s)
    except (NoHandler, CallTimeout) as error:
        why = "no one is there to ask" if isinstance(error, NoHandler) else "no answer came in time"
        raise Denied(f"{question.name} needs approval, and {why}. {advice}") from None
    if approval.decision == "no":
        raise Denied(f"The user refused {question.name}. {approval.reason}".strip())
    return approval.decision
