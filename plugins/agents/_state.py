"""A run's conversations. Replay rebuilds all of this by running the loops again.

What must outlive the host is listed in `_keeping.py`.
"""

import functools
from typing import Any, ClassVar, Literal

import anyio
import attrs
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from cellbus.bus import Message
from cellbus.kernel import CallHandle, Context, HandlerInfo
from cellbus.plugins.contracts import AgentReply, ChatMessage, Hit, ProposedStep, ToolSpec

from ._briefing import Briefing
from ._definitions import Agent, subagents_of
from ._evidence import Evidence
from ._window import Window

TaskStatus = Literal["running", "awaiting_user", "completed", "incomplete", "failed", "cancelled"]


class AgentSettings(Message):
    path_keys: ClassVar = ("folders",)
    harmless_keys: ClassVar = ("max_",)
    hidden_keys: ClassVar = ("definitions",)
    are_recorded: ClassVar = True
    more_keys: ClassVar = {"folders": ()}
    fixed_keys: ClassVar = ("definitions",)

    definitions: dict[str, Agent]
    cells: bool = True
    max_tool_result_chars: PositiveInt = 30_000
    max_listed_chars: NonNegativeInt = 11_500
    pinned: tuple[str, ...] = ()
    max_history_chars: PositiveInt | None = None
    max_subagents: PositiveInt = 200
    question_expire_s: PositiveFloat = 3600

    @functools.cached_property
    def delegates(self) -> dict[str, Agent]:
        """The agents that some agent can delegate to. Each is a tool, by this name."""
        everyone = self.definitions
        return {
            each.tool_name: each
            for one in everyone.values()
            for each in subagents_of(one, everyone)
        }


class Mail(Message):
    """A sub-agent's report, or a parent's steering. Its id is that of the call that caused it."""

    id: str
    text: str
    task_id: str | None = None


@attrs.define(eq=False)
class Task:
    """A sub-agent, as its parent knows it."""

    id: str
    agent: str
    title: str
    key: str | None
    model: str | None
    toolkit: str | None
    conversation: "Conversation"
    skill: str | None = None
    status: TaskStatus = "running"
    handle: CallHandle[AgentReply] | None = None
    report: Mail | None = None
    closed: bool = False


@attrs.define(eq=False)
class Conversation:
    id: str
    is_subagent: bool
    history: list[ChatMessage] = attrs.Factory(list)
    briefing: Briefing | None = None
    window: Window = attrs.Factory(Window)
    turns: anyio.Lock = attrs.Factory(lambda: anyio.Lock(fast_acquire=True))
    tasks: dict[str, Task] = attrs.Factory(dict)
    mail: dict[str, Mail] = attrs.Factory(dict)  # Not yet read.
    read: set[str] = attrs.Factory(set)
    _news: anyio.Event | None = None
    context: Any = None
    hits: dict[str, Hit] = attrs.Factory(dict)  # By node id: all that its answers may cite.
    sessions: dict[str, bool] = attrs.Factory(dict)  # Its cells', and whether each has the context.
    open_turn: str | None = None  # The call of a turn that is under way, or was cancelled.
    # The tools that its model was first shown, by the agent, toolkit and skill that was asked.
    listings: dict[tuple[str | None, ...], tuple[ToolSpec, ...]] = attrs.Factory(dict)
    # Those that were cut, by id. The oldest is first.
    results: dict[str, str] = attrs.Factory(dict)
    stored: dict[Any, Any] = attrs.Factory(dict)  # Its parts, as they were last kept.

    def post(self, mail: Mail) -> None:
        if mail.id not in self.read:
            self.mail[mail.id] = mail
        if self._news is not None:
            self._news.set()
            self._news = None

    def mark_read(self, id: str) -> bool:
        """Return whether it was unread."""
        unread = id not in self.read
        self.read.add(id)
        self.mail.pop(id, None)
        return unread

    async def wait_for_news(self) -> None:
        self._news = self._news or anyio.Event()
        await self._news.wait()


@attrs.define(eq=False)
class Turn:
    """One `AskAgent`, and what it may do."""

    agent: Agent
    conversation: Conversation
    depth: int
    tools: dict[str, HandlerInfo] = attrs.Factory(dict)  # All that it may call, listed or not.
    listed_tools: tuple[ToolSpec, ...] = ()
    delegates: list[str] = attrs.Factory(list)  # The ids of the sub-agents that it is offered.
    evidence: Evidence = attrs.Factory(Evidence)
    handoff: list[ProposedStep] = attrs.Factory(list)
    sections: dict[str, str] = attrs.Factory(dict)  # Of its prompt, in order, as they are now.
    may_extend: bool = False  # Whether someone answers `ExtendTurn`.
    wrapping_up: bool = False
    slowest_s: float | None = None
    question: str | None = None
    started: list[CallHandle[AgentReply]] = attrs.Factory(list)


@attrs.define
class RunAgents:
    conversations: dict[str, Conversation] = attrs.Factory(dict)
    turns: dict[str, Turn] = attrs.Factory(dict)  # By call id.
    fatal: str | None = None  # Why no agent may go on.
    is_restored: bool = False


def turn_above(ctx: Context) -> Turn | None:
    """The turn of the nearest agent that this call is made for."""
    for above in reversed(ctx.ancestry):
        if above.kind == "agent" and (turn := ctx.for_run(RunAgents).turns.get(above.call_id)):
            return turn
    return None
