"""What the loop itself says to a model."""

import json
import re
from collections.abc import Sequence
from typing import Any

from cellbus.bus import encode
from cellbus.plugins.contracts import SkillSummary, SkillText

from ._definitions import matches
from ._inbox import Inbox
from ._state import Turn

_CELLS = """\
## Cells
`run_cell` runs real Python, and its variables last. Use it for loops, arithmetic and many calls at once.
In a cell, `tools.NAME(**arguments)` calls one of your tools and returns plain data, or raises `CallError`.
`tool_call_batched([{"tool": NAME, "arguments": {...}}, ...])` makes calls side by side.
`model_query(prompt, schema=None)` asks a model, and `model_query_batched` takes a list of such dicts.
`display(x)` and `plt.show()` show the user a table or a chart.
`graph_run(steps)` runs steps that depend on each other: `print(graph_run.__doc__)` says how.
A cell can't open the workspace or the network itself: use tools. Print only what you need to see."""

_DELEGATION = """\
## Sub-agents
A sub-agent sees nothing of this conversation, only what you pass. Each takes the same arguments:
`prompt` is the job, and `objective` why it matters. `evidence` is what is already known, `constraints`
what it must respect, and `must_not_assume` what it has to check. `expected_output` is the form of the
answer, and `citation_requirement` what its claims must cite. `model` overrides its own.
With `blocking` you get its result as the call's. Otherwise it works in the background, and its result
comes to you in a later turn: don't poll for it. Only a result marked "completed" is finished work."""

IN_THE_BACKGROUND = (
    "You are working in the background. Don't ask questions unless you can't go on safely: "
    "make a safe best effort, and state what you assumed."
)
WRAP_UP = "{} Call no more tools. Answer with what you have, and say what is unfinished."
SUMMARISE = (
    "Summarise this transcript for the assistant, who will go on from your summary alone. Keep the "
    "user's requests, decisions, exact names and figures, and what remains to be done."
)
REPAIR = """\
[Your answer was not sent, because of its footnotes]
{}
Write the whole answer again. A footnote is like [^1]: NODE_ID SOURCE_REF "exact words from that hit".
Leave out any claim that no hit supports."""

_CONDITION = re.compile(r" *<!-- if (.+?) -->")


def own_sections(
    turn: Turn, skill: SkillText | None, skills: Sequence[SkillSummary], servers: Sequence[str]
) -> dict[str, str]:
    policy = [_applicable(turn.agent.prompt, turn), skill.instructions if skill else ""]
    rows = [f"- {each.name}: {each.description}" for each in skills]
    names = [f"- {each}: the tools named {each}_*" for each in servers]
    tools = [_cells(turn) * ("run_cell" in turn.tools), _DELEGATION * bool(turn.delegates)]
    return {
        "policy": "\n\n".join(filter(None, policy)),
        "skills": _listing("## Skills\nWhen one fits the job, use `run_skill`.", rows),
        "mcp": _listing("## MCP servers", names),
        "tools": "\n\n".join(filter(None, tools)),
    }


def _listing(heading: str, rows: list[str]) -> str:
    return "\n".join([heading, *rows]) if rows else ""


def _applicable(prompt: str, turn: Turn) -> str:
    """A line with ``<!-- if TOOL ... -->`` is kept only if the agent has one of those tools."""
    lines = []
    for line in prompt.split("\n"):
        wanted = _CONDITION.search(line)
        if wanted is None or any(matches(name, wanted[1].split()) for name in turn.tools):
            lines.append(_CONDITION.sub("", line))
    return "\n".join(lines)


def _cells(turn: Turn) -> str:
    text = _CELLS
    if "copy_in" in turn.unlisted:
        text += "\n`copy_in(path)` brings a file of the workspace into the cell's folder, binary or not."
    if "copy_out" in turn.unlisted:
        text += "\n`copy_out(path)` puts a file that the cell made into the workspace."
    if turn.delegates:
        text += (
            "\n`agent_query(agent, prompt)` waits for a sub-agent; so does `agent_query_batched`."
        )
    if (context := turn.conversation.context) is not None:
        size = f" of length {len(context):,}" if isinstance(context, (str, list, dict)) else ""
        kind = type(context).__name__
        text += f"\nThe user's input is in `context`, a {kind}{size}. Explore it by code."
    return text


def news(inbox: Inbox, mail: list[str]) -> str:
    rows = [f"- {task.task_id} ({task.agent}, {task.title}): {task.status}" for task in inbox.tasks]
    roster = "\n".join(["[Your sub-agents, as they are now]", *rows]) if rows else ""
    return "\n\n".join(filter(None, [roster, *mail]))


def as_text(value: Any) -> str:
    readable = _with_tables_as_text(encode(value))
    return readable if isinstance(readable, str) else json.dumps(readable, ensure_ascii=False)


def _with_tables_as_text(data: Any) -> Any:
    if isinstance(data, list):
        return [_with_tables_as_text(each) for each in data]
    if not isinstance(data, dict):
        return data
    if "$bytes" in data and "table" in data:
        return data["text"]
    return {key: _with_tables_as_text(each) for key, each in data.items()}


def cut(text: str, limit: int | None) -> str:
    """Keep the start and the end, and say what is missing."""
    if limit is None or len(text) <= limit:
        return text
    tail = limit // 4
    note = f"\n[cut: {len(text) - limit:,} of {len(text):,} characters are left out here]\n"
    return text[: limit - tail] + note + text[len(text) - tail :]
