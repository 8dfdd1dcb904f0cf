"""Skills: instructions that a sub-agent follows, with only the tools that they declare."""

from cellbus.bus import Message
from cellbus.kernel import Request


class SkillSummary(Message):
    name: str
    description: str


class SkillText(Message):
    instructions: str
    tools: tuple[str, ...] | None
    """The names of those that it may use, or None for all that only read."""
    without: tuple[str, ...] = ()


class ListSkills(Request[tuple[SkillSummary, ...]], kind="skills", cost={}, bookkeeping=True):
    """Ask which skills there are."""


class ReadSkill(Request[SkillText], kind="skills", cost={}, bookkeeping=True):
    name: str
