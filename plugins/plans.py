"""Plans that a person reviews, and the run's shared board of things to do."""

from typing import Any, Literal

import attrs
from pydantic import PositiveFloat

from cellbus.bus import Event, Message
from cellbus.kernel import CallFailed, CallTimeout, Context, Denied, NoHandler, Plugin
from cellbus.plugins.contracts import CallTool, PlanVerdict, ReviewPlan, tool

__all__ = ["BoardChanged", "plans"]

_MAX_CARDS = 500
Status = Literal["pending", "in_progress", "done", "blocked"]


class PlanSettings(Message):
    expire_s: PositiveFloat = 3600


class Card(Message):
    id: int
    title: str
    status: Status = "pending"


class BoardChanged(Event):
    """A card was added or moved."""

    card: Card


@attrs.define
class _Board:
    verdict: str = "approved"
    cards: list[Card] = attrs.Factory(list)


def plans(**settings: Any) -> Plugin:
    """Make the plugin with `request_plan_review` and `todo`."""
    plugin = Plugin("plans", settings=PlanSettings)
    plugin.guard(CallTool)(hold_writes)
    for function in (request_plan_review, todo):
        tool(plugin, effect="read", replay="rerun", lazy=True)(function)
    return plugin.configure(**settings)


async def hold_writes(request: CallTool, ctx: Context) -> None:
    changes_board = request.name == "todo" and request.arguments.get("action", "list") != "list"
    if (ctx.effect != "read" or changes_board) and (
        verdict := ctx.for_run(_Board).verdict
    ) != "approved":
        state = "was rejected" if verdict == "rejected" else "is under revision"
        raise Denied(f"The plan {state}. Get one approved with request_plan_review first.")


async def request_plan_review(summary: str, steps: list[str], ctx: Context) -> PlanVerdict:
    """Show the user a plan, and wait for approved, rejected or revise, with their feedback."""
    try:
        review = ReviewPlan(summary=summary, steps=tuple(steps))
        verdict = await ctx.call(review, timeout_s=ctx.settings.expire_s)
    except NoHandler:
        feedback = "No one is there to review it. Tools still need their own approval."
        verdict = PlanVerdict(decision="approved", feedback=feedback)
    except CallTimeout:
        verdict = PlanVerdict(decision="rejected", feedback="No answer came in time.")
    ctx.for_run(_Board).verdict = verdict.decision
    return verdict


async def todo(
    ctx: Context,
    action: Literal["list", "add", "update"] = "list",
    title: str | None = None,
    id: int | None = None,
    status: Status | None = None,
) -> list[Card]:
    """Use the board that all of this run's agents share, and return its cards.

    Args:
        action: "add" needs a title. "update" needs an id, and a status or a title.
    """
    cards = ctx.for_run(_Board).cards
    if action == "add" and title and len(cards) < _MAX_CARDS:
        cards.append(card := Card(id=len(cards) + 1, title=title, status=status or "pending"))
    elif action == "update" and id is not None and 1 <= id <= len(cards):
        old = cards[id - 1]
        card = cards[id - 1] = Card(id=id, title=title or old.title, status=status or old.status)
    elif action == "list":
        return list(cards)
    else:
        raise CallFailed(
            f"To add, give a title (up to {_MAX_CARDS} cards). To update, give an id from 1 to {len(cards)}."
        )
    board = list(cards)
    await ctx.publish(BoardChanged(card=card))
    return board
