"""What an agent is offered, and the guards that hold it and its cells to that."""

from fnmatch import fnmatchcase

from cellbus.kernel import Context, Denied, HandlerInfo, ListHandlers
from cellbus.plugins.contracts import (
    AskAgent,
    CallTool,
    ListSkills,
    NarrowTools,
    ReadAutonomy,
    ReadSkill,
    ToolSpec,
)

from ._definitions import Agent, subagents_of, suggestion, tier_refusal
from ._state import AgentSettings, Turn, turn_above

MAX_DEPTH = 3  # Levels of sub-agents below the agent that the host asked.
MANAGING = ("list_subagents", "wait_subagent", "steer_subagent", "close_subagent")
FOR_SKILLS = ("propose_steps", "read_skill_file", "run_skill_script")
SPAWNING = ("spawn_async_subagent", "continue_subagent")


def delegates_of(turn: Turn, settings: AgentSettings) -> list[Agent]:
    return [] if turn.depth >= MAX_DEPTH else subagents_of(turn.agent, settings.definitions)


async def offer(turn: Turn, request: AskAgent, ctx: Context) -> dict[str, ToolSpec]:
    settings: AgentSettings = ctx.settings
    handlers = await ctx.call(ListHandlers())
    kinds = {each.kind for each in handlers}
    read_only = "autonomy" in kinds and await ctx.call(ReadAutonomy()) == "read-only"
    delegates = [each.id for each in delegates_of(turn, settings)]

    toolkit, parent = request.toolkit, turn_above(ctx)
    skill = await ctx.call(ReadSkill(name=request.skill)) if request.skill else None
    may_run_skills = "skills" in kinds and _skill_refusal(turn) is None
    known = await ctx.call(ListSkills()) if may_run_skills else ()
    if skill is not None:
        turn.notes.append(skill.instructions)
    if known:
        rows = (f"- {each.name}: {each.description}" for each in known)
        turn.notes.append("\n".join(["## Skills\nWhen one fits the job, use `run_skill`.", *rows]))

    def is_offered(name: str, tool: HandlerInfo) -> bool:
        if name in FOR_SKILLS or name == "run_skill":
            return bool(known) if name == "run_skill" else skill is not None
        if skill is not None:  # It only narrows: what its parent lacks, it lacks.
            declared = (
                tool.effect == "read"
                if skill.tools is None
                else any(fnmatchcase(name, each) for each in skill.tools)
            )
            if not declared or (parent is not None and not parent.agent.has_tool(name)):
                return False
        if name in settings.delegates:
            return name in delegates
        if name in MANAGING or name in SPAWNING:
            return bool(delegates or (known and name != "spawn_async_subagent"))
        if name == "run_cell" and (read_only or not settings.cells or "cell" not in kinds):
            return False
        if read_only and tool.effect != "read":
            return False
        in_toolkit = (
            toolkit is None or tool.plugin in (toolkit, "agents") or name.startswith(f"{toolkit}_")
        )
        return in_toolkit and turn.agent.has_tool(name)

    return {
        each.target: ToolSpec(
            name=each.target,
            description=each.about.get("description", ""),
            parameters=each.about.get("parameters", {"type": "object"}),
        )
        for each in handlers
        if each.kind == "tool" and each.target and is_offered(each.target, each)
    }


def dispatch_refusal(
    *, wrapping_up: bool, remaining_s: float | None, slowest_s: float | None
) -> str | None:
    """Refuse a delegation that the turn can't see through. Only what it has observed counts."""
    if wrapping_up:
        return "This turn is wrapping up. Answer with what you have."
    if remaining_s is None or slowest_s is None or remaining_s >= slowest_s:
        return None
    return f"{remaining_s:.0f}s remain, and a sub-agent took {slowest_s:.0f}s. Answer with what you have."


def _is_for_the_model(name: str, settings: AgentSettings) -> bool:
    return name in settings.delegates or name in (
        *SPAWNING,
        *MANAGING,
        "run_cell",
        "ask_user",
        "run_skill",
        "propose_steps",
    )


async def narrow_tools(request: NarrowTools, ctx: Context) -> list[str]:
    turn = turn_above(ctx)
    names = (name for name in request.names if turn is None or name in turn.tools)
    return [name for name in names if not _is_for_the_model(name, ctx.settings)]


async def own_tools_only(request: CallTool, ctx: Context) -> None:
    settings: AgentSettings = ctx.settings
    above = ctx.ancestry
    turn, caller = turn_above(ctx), above[-1].kind if above else None
    delegating = request.name in (*SPAWNING, "run_skill") or request.name in settings.delegates
    if _is_for_the_model(request.name, settings) and (caller != "agent" or turn is None):
        raise Denied(
            f"Only an agent can call {request.name}. In a cell, use agent_query to delegate."
        )
    if turn is None or caller not in ("agent", "cell"):  # What a tool calls is its own business.
        return
    if request.name not in turn.tools:
        has = ", ".join(turn.tools) or "none"
        raise Denied(f"{turn.agent.id!r} has no tool {request.name!r}. It has: {has}.")
    if delegating:
        if request.name == "spawn_async_subagent":
            _check_delegate(turn, request.arguments["agent_id"], settings)
        _check_time(turn, ctx)


async def own_subagents_only(request: AskAgent, ctx: Context) -> None:
    if (turn := turn_above(ctx)) is not None:
        if request.skill is None:
            _check_delegate(turn, request.agent, ctx.settings)
        elif problem := _skill_refusal(turn):
            raise Denied(problem)
        if ctx.ancestry[-1].kind == "cell":  # A delegating tool has been checked already.
            _check_time(turn, ctx)


def _skill_refusal(turn: Turn) -> str | None:
    if (
        turn.agent.tier == "worker"
        or turn.depth >= MAX_DEPTH
        or not turn.agent.has_tool("run_skill")
    ):
        return f"{turn.agent.id!r} can't run skills here."
    return None


def _check_delegate(turn: Turn, name: str, settings: AgentSettings) -> None:
    if turn.depth >= MAX_DEPTH:
        raise Denied(f"Delegation stops at depth {MAX_DEPTH}. Do this yourself.")
    if name in settings.definitions and (
        problem := tier_refusal(turn.agent, settings.definitions[name])
    ):
        raise Denied(problem)
    if name not in (allowed := [each.id for each in delegates_of(turn, settings)]):
        has = ", ".join(allowed) or "none"
        raise Denied(
            f"{turn.agent.id!r} has no sub-agent {name!r}.{suggestion(name, allowed)} It has: {has}."
        )


def _check_time(turn: Turn, ctx: Context) -> None:
    facts = {"remaining_s": ctx.remaining_s, "slowest_s": turn.slowest_s}
    if problem := dispatch_refusal(wrapping_up=turn.wrapping_up, **facts):
        raise Denied(problem)
