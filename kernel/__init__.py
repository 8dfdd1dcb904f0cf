"""Plugins' lifetimes, runs and the door."""

from ._context import Ancestor, Context
from ._core import HandlerInfo, ListHandlers, ReadClock
from ._errors import (
    CallCancelled,
    CallError,
    CallFailed,
    CallTimeout,
    CallUncertain,
    Denied,
    LimitExceeded,
    NoHandler,
    PluginError,
    describe,
)
from ._kernel import Kernel, open_kernel
from ._lifetimes import PluginFailed
from ._playback import Divergence, Recorded, Supplied
from ._plugin import Plugin, is_context
from ._request import Effect, Request
from ._run import CallHandle, Run
from ._threads import CancelFlag, ThreadAbandoned

__all__ = [
    "Ancestor",
    "CallCancelled",
    "CallError",
    "CallFailed",
    "CallHandle",
    "CallTimeout",
    "CallUncertain",
    "CancelFlag",
    "Context",
    "Denied",
    "Divergence",
    "Effect",
    "HandlerInfo",
    "Kernel",
    "LimitExceeded",
    "ListHandlers",
    "NoHandler",
    "Plugin",
    "PluginError",
    "PluginFailed",
    "ReadClock",
    "Recorded",
    "Request",
    "Run",
    "Supplied",
    "ThreadAbandoned",
    "describe",
    "is_context",
    "open_kernel",
]
