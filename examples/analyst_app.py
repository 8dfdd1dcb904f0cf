"""An analyst in a FastAPI app: one conversation for each tenant, streamed, with approvals.

    uvicorn analyst_app:app
    curl -N -H 'X-Tenant: acme' -X POST 'localhost:8000/ask?prompt=total'

It needs pandas and the extra `web`. With CELLBUS_MODEL it asks that model. Without, a scripted
one stands in, which knows the prompts in CELLS.
"""

import contextlib
import os
from typing import Annotated

import anyio
from fastapi import FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse

import cellbus
from cellbus.plugins.agents import Agent, agents
from cellbus.plugins.approvals import approvals
from cellbus.plugins.cells import cells
from cellbus.plugins.models import models
from cellbus.testing import ScriptedModel, use

CELLS = {
    "total": """
import pandas
weeks = [{"tool": "sales", "arguments": {"week": week}} for week in range(20)]
frame = pandas.DataFrame(tool_call_batched(weeks))
print(frame.groupby("tenant").amount.sum().to_dict())""",
    "everything": "for _ in range(3000): print(frame.to_json())",
    "forever": "print('thinking')\nwhile True: pass",
    "best": "print(frame.amount.max())",
    "refund": "print(tools.refund(order=7))",
}
Tenant = Annotated[str, Header(alias="X-Tenant")]  # A real app takes it from the signed-in user.
shop, refunds, questions = cellbus.Plugin("shop"), [], {}


@cellbus.tool(shop, effect="read")
async def sales(week: int, ctx: cellbus.Context) -> dict:
    """Return the caller's sales in one week."""
    tenant = ctx.tags["tenant"]  # From the run, so no model or cell can choose it.
    return {"tenant": tenant, "week": week, "amount": week * len(tenant)}


@cellbus.tool(shop, effect="write")
async def refund(order: int, ctx: cellbus.Context) -> str:
    """Pay an order back."""
    refunds.append([ctx.tags["tenant"], order])
    return "refunded"


@shop.handle(cellbus.RequestApproval, effect="read")
async def ask_the_user(request: cellbus.RequestApproval, ctx: cellbus.Context) -> cellbus.Approval:
    """The browser sees this call start, and posts the decision to its id."""
    send, receive = anyio.create_memory_object_stream(1)
    questions[ctx.tags["tenant"], ctx.call_id] = send
    try:
        with send, receive:
            return await receive.receive()
    finally:
        questions.pop((ctx.tags["tenant"], ctx.call_id), None)


def scripted(request: cellbus.QueryModel) -> object:
    last = request.messages[-1]
    return last.text[:200] if last.role == "tool" else use("run_cell", code=CELLS[last.text])


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI):
    name = os.environ.get("CELLBUS_MODEL")
    model = models(name) if name else ScriptedModel(scripted, repeat=True)
    analyst = Agent(
        id="analyst", prompt="Answer with pandas.", tools=["run_cell", "sales", "refund"]
    )
    plugins = shop, model, cells(preload=["pandas"]), agents(analyst), approvals()
    async with cellbus.open_kernel(*plugins, journal="analyst.db") as app.state.kernel:
        app.state.runs, app.state.opening = {}, anyio.Lock()
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/ask")
async def ask(prompt: str, tenant: Tenant) -> StreamingResponse:
    async with app.state.opening:
        if tenant not in app.state.runs:
            app.state.runs[tenant] = await app.state.kernel.start_run(tags={"tenant": tenant})
    run = app.state.runs[tenant]

    async def stream():
        async with run.events() as events:  # A slow reader holds up no one.
            turn = run.start(cellbus.AskAgent(agent="analyst", prompt=prompt))
            try:
                async for envelope in events:
                    yield f"data: {envelope.to_json()}\n\n"
                    is_end = isinstance(envelope.event, cellbus.CallFinished)
                    if is_end and envelope.call_id == turn.call_id:
                        break
            finally:
                turn.cancel()  # If the tab was closed. The session keeps its variables.

    return StreamingResponse(stream(), media_type="text/event-stream")


@app.post("/approvals/{call_id}")
async def decide(call_id: str, approval: cellbus.Approval, tenant: Tenant) -> None:
    if (question := questions.pop((tenant, call_id), None)) is None:
        raise HTTPException(404, "Nothing is waiting for that.")
    question.send_nowait(approval)


@app.get("/refunds")
async def list_refunds(tenant: Tenant) -> list[int]:
    return [order for payer, order in refunds if payer == tenant]
