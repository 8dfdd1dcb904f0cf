"""Asking a person for permission."""

from typing import Any, Literal

from cellbus.bus import Message
from cellbus.kernel import Effect, Request

Autonomy = Literal["read-only", "supervised", "full"]


class Approval(Message):
    """ "once" allows this call, and "always" every call of this tool in this run."""

    decision: Literal["once", "always", "no"]
    reason: str = ""


class RequestApproval(Request[Approval], kind="approval", target="name", cost={}, asks_person=True):
    """Ask whether a call may go ahead. A host answers by handling this."""

    name: str
    arguments: dict[str, Any] = {}  # noqa: RUF012
    effect: Effect = "write"
    asked_by: tuple[str, ...] = ()
    """The calls above it, outermost first, such as ``("agent main", "cell main")``."""
    once_only: bool = False
    """It must be put to the person, whatever they have allowed before. "always" counts as "once"."""


class ConfirmCall(Request[None], kind="confirmation", cost={}):
    """From a guard: have the person confirm the guarded call, under any autonomy, or raise `Denied`.

    `arguments` is what they are shown. They are not asked to approve that call again.
    """

    name: str
    arguments: dict[str, Any]


class ReadAutonomy(Request[Autonomy], kind="autonomy", cost={}, bookkeeping=True):
    """Ask how much tools may do without asking."""
