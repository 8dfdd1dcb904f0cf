"""The requests and events that plugins exchange, and the `tool` decorator."""

from ._approvals import Approval, Autonomy, RequestApproval
from ._cells import (
    CellCall,
    CellFailed,
    CellFile,
    CellPrinted,
    CellResult,
    CellWroteFiles,
    CloseSession,
    Emitted,
    ListSessions,
    ReadCellFile,
    RunCell,
    SessionInfo,
    SessionLost,
    SessionRestored,
)
from ._tools import CallTool, tool

__all__ = [
    "Approval",
    "Autonomy",
    "CallTool",
    "CellCall",
    "CellFailed",
    "CellFile",
    "CellPrinted",
    "CellResult",
    "CellWroteFiles",
    "CloseSession",
    "Emitted",
    "ListSessions",
    "ReadCellFile",
    "RequestApproval",
    "RunCell",
    "SessionInfo",
    "SessionLost",
    "SessionRestored",
    "tool",
]
