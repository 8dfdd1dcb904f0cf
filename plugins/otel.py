"""Calls as nested OpenTelemetry spans, by the GenAI conventions. It needs the extra `otel`."""

from collections.abc import AsyncIterator
from typing import Any

from cellbus.bus import CallFinished, CallStarted, RunFinished, RunResumed, RunStarted
from cellbus.kernel import Context, Plugin, PluginError

__all__ = ["otel"]

_OPERATIONS = {
    "agent": ("invoke_agent", "gen_ai.agent.name"),
    "model": ("chat", "gen_ai.request.model"),
    "tool": ("execute_tool", "gen_ai.tool.name"),
}
Heard = CallStarted | CallFinished | RunStarted | RunResumed | RunFinished


def otel(tracer_provider: Any = None) -> Plugin:
    """Make the plugin. Spans hold names, times, statuses and tokens, but no prompt or argument."""
    try:
        from opentelemetry import trace
    except ImportError:
        raise PluginError(
            "This needs the extra `otel`. In cellbus's folder: pip install '.[otel]'"
        ) from None
    plugin, tracer = Plugin("otel"), trace.get_tracer("cellbus", tracer_provider=tracer_provider)

    @plugin.lifespan
    async def spans() -> AsyncIterator[dict[str | None, dict[str | None, trace.Span]]]:
        yield {}  # By run and call. Ended ones stay, for a background call may outlive its parent.

    @plugin.subscribe(
        CallStarted, CallFinished, RunStarted, RunResumed, RunFinished, capacity=16_384
    )
    async def record(event: Heard, ctx: Context) -> None:
        assert ctx.envelope is not None
        when, run = int(ctx.envelope.time * 1e9), ctx.state.setdefault(ctx.run_id, {})
        if isinstance(event, (RunStarted, RunResumed)):
            tags = {f"cellbus.tag.{key}": value for key, value in ctx.tags.items()}
            run[None] = tracer.start_span(
                "run", start_time=when, attributes={"cellbus.run_id": ctx.run_id or "", **tags}
            )
        elif isinstance(event, CallStarted):
            parent = run.get(event.parent_id) or run.get(None)
            name, attributes = _describe(event, ctx.run_id or "")
            kind = trace.SpanKind.CLIENT if event.kind == "model" else trace.SpanKind.INTERNAL
            context = parent and trace.set_span_in_context(parent)
            run[event.call_id] = tracer.start_span(name, context, kind, attributes, start_time=when)
        else:
            key = event.call_id if isinstance(event, CallFinished) else None
            if (span := run.get(key)) is not None:
                for meter, amount in (getattr(event, "charges", None) or {}).items():
                    if meter in ("input_tokens", "output_tokens"):
                        span.set_attribute(f"gen_ai.usage.{meter}", int(amount))
                if event.status != "ok":
                    span.set_attribute("error.type", event.status)
                    span.set_status(trace.StatusCode.ERROR)
                span.end(when)
                run[key] = trace.NonRecordingSpan(span.get_span_context())
            if key is None:
                del ctx.state[ctx.run_id]

    return plugin


def _describe(event: CallStarted, run_id: str) -> tuple[str, dict[str, str]]:
    attributes, name = {"cellbus.call_id": event.call_id}, event.name
    if event.kind not in _OPERATIONS:
        return f"{event.kind} {name}", attributes
    operation, key = _OPERATIONS[event.kind]
    if event.kind == "model" and ":" in name:
        attributes["gen_ai.provider.name"], name = name.split(":", 1)
    attributes |= {"gen_ai.operation.name": operation, key: name, "gen_ai.conversation.id": run_id}
    return f"{operation} {name}", attributes
