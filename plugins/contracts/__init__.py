"""The requests and events that plugins exchange, and the `tool` decorator."""

from ._approvals import Approval, Autonomy, RequestApproval
from ._cells import CellCall, CellFailed, CellPrinted, CellResult, Emitted, RunCell
from ._tools import CallTool, tool

__all__ = [
    "Approval",
    "Autonomy",
    "CallTool",
    "CellCall",
    "CellFailed",
    "CellPrinted",
    "CellResult",
    "Emitted",
    "RequestApproval",
    "RunCell",
    "tool",
]
