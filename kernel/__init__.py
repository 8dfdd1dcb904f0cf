"""Plugins' lifetimes, runs and the door."""

from cellbus.bus import (
    Ancestor,
    CallCancelled,
    CallError,
    CallFailed,
    CallTimeout,
    CallUncertain,
    CancelFlag,
    Denied,
    Divergence,
    Effect,
    HandlerInfo,
    LimitExceeded,
    ListHandlers,
    NoHandler,
    PluginError,
    PluginFailed,
    ReadClock,
    Recorded,
    Request,
    Supplied,
    ThreadAbandoned,
    describe,
)

from ._context import Context
from ._kernel import Kernel, open_kernel
from ._plugin import Plugin, is_context
from ._run import CallHandle, Run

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
