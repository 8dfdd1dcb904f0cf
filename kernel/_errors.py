"""The ways in which a call or a plugin fails."""

from typing import Any, ClassVar

from pydantic import ValidationError

from cellbus.bus import CallStatus


class PluginError(Exception):
    """A plugin can't be defined, configured, loaded or unloaded."""


class CallError(Exception):
    """A call ended without a reply. `partial` holds what was done so far, if its handler said."""

    status: ClassVar[CallStatus] = "failed"
    call_id: str | None = None  # Set by the door.
    is_recorded = False  # It comes from a journal.

    def __init__(self, message: str = "", *, partial: Any = None) -> None:
        super().__init__(message)
        self.partial = partial


class CallFailed(CallError):
    """The handler raised, or let the error of a call of its own escape. See `__cause__`."""


class CallCancelled(CallError):
    """The call was stopped by its flag or its handle, or its run or plugin went away."""

    status = "cancelled"


class CallTimeout(CallError):
    """The call passed its own `timeout_s`."""

    status = "timeout"


class CallUncertain(CallError):
    """The call was dispatched, and no one knows whether it took effect."""

    status = "uncertain"


class Denied(CallError):
    """A guard refused the call, or could not decide."""

    status = "denied"


class LimitExceeded(CallError):
    """The call would pass a budget or a limit."""

    status = "limit"


class NoHandler(CallError):
    """No loaded plugin answers this request."""

    status = "no_handler"


def sole(error: BaseException) -> BaseException:
    """The one exception inside any task groups' wrapping, or the group if it holds more."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def describe(error: BaseException) -> str:
    """Say what went wrong, for a person or a model. Invalid data is named by field, not quoted."""
    error = sole(error)
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(describe, error.exceptions))
    if isinstance(error, ValidationError):
        problems = ((".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()[:10])
        return "; ".join(f"{field}: {text}" if field else text for field, text in problems)
    if isinstance(error, (CallError, PluginError)) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
