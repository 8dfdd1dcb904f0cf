"""The three jobs in examples/, done as their users would."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import httpx
import pytest

from cellbus.bus import read_journal

from support import ROOT, command, descendants, is_running

TENANTS = ["t" * n for n in range(1, 11)]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def output(*words):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        words, capture_output=True, text=True, env=environment, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


async def analyst_job(port):
    async def ask(tenant, prompt, decision=None, leave_at=None):
        printed, headers = "", {"X-Tenant": tenant}
        async with client.stream(
            "POST", "/ask", params={"prompt": prompt}, headers=headers
        ) as reply:
            async for line in reply.aiter_lines():
                event = json.loads(line.removeprefix("data: ") or "{}")
                if event.get("type") == "cell.printed":
                    printed += event["data"]["text"]
                    if printed == leave_at:
                        tabs[tenant].cancel()
                elif event.get("type") == "call.started" and event["data"]["kind"] == "approval":
                    where, body = f"/approvals/{event['call_id']}", {"decision": decision}
                    assert (await client.post(where, json=body, headers={"X-Tenant": "x"})).is_error
                    (await client.post(where, json=body, headers=headers)).raise_for_status()
        return printed

    async def user(tenant):
        assert await ask(tenant, "total") == f"{{{tenant!r}: {190 * len(tenant)}}}\n"
        with anyio.CancelScope() as tabs[tenant]:
            await ask(tenant, "forever", leave_at="thinking\n")
        assert await ask(tenant, "best") == f"{19 * len(tenant)}\n"

    tabs = {}
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
        await ask("slow", "total")
        with socket.socket() as slow:  # It asks for megabytes, and reads none of them.
            slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            slow.connect(("127.0.0.1", port))
            slow.sendall(
                b"POST /ask?prompt=everything HTTP/1.1\r\nHost: a\r\nX-Tenant: slow\r\n\r\n"
            )
            async with anyio.create_task_group() as users:
                for tenant in TENANTS:
                    users.start_soon(user, tenant)
        assert [await ask("t", "refund", "once"), await ask("tt", "refund", "no")] == [
            "refunded\n",
            "",
        ]
        paid = [(await client.get("/refunds", headers={"X-Tenant": t})).json() for t in TENANTS]
        assert paid == [[7], *[[]] * 9]


def test_an_analyst_in_a_fastapi_app():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        where = ["--app-dir", ROOT / "examples", "--fd", str(listener.fileno())]
        words = [
            sys.executable,
            "-m",
            "uvicorn",
            "analyst_app:app",
            *where,
            "--log-level",
            "warning",
        ]
        options = {"pass_fds": [listener.fileno()], "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(words, **options) as server:
            try:
                anyio.run(analyst_job, listener.getsockname()[1])
                family = descendants(server.pid)
            finally:
                server.send_signal(signal.SIGINT)
                complaints = server.communicate(timeout=60)[1]
    assert (complaints, len(family) > 20, any(map(is_running, family))) == ("", True, False)
    with read_journal("analyst.db") as records:
        assert [run.status for run in records.runs()] == ["ok"] * 11


@pytest.mark.timeout(300)
def test_installing_other_peoples_work(monkeypatch):
    said = output(ROOT / "examples/install_others_work.sh")
    for part in (
        "can't be used",
        "word-count: loaded",
        "legacy: isolated",
        "mcp.sums: loaded",
        'value: ["failed", "Ahoy", "7.1.2", {"result": 3}]',
    ):
        assert part in said
    (journal,) = Path("home").rglob("*.db")
    with read_journal(journal) as records:
        calls = records.calls(records.find_run("last").id).values()
    assert [each.name for each in calls if each.status == "denied"] == ["read_file"]
    assert "PermissionError" in next(each.reply["error"] for each in calls if each.kind == "cell")
    assert command("replay", "last", "--journal", journal, "-q").returncode == 0


def test_debugging_a_wrong_answer():
    assert output(sys.executable, ROOT / "examples/debug_wrong_answer.py").splitlines() == [
        "last night: 2400",
        "found: sales region='south'",
        "replayed: 2400",
        "replayed: 2400",
        "at the break: ['day', 'random', 'sample']",
        "another prompt: diverged | live calls: 0",
        "forked: 600 | report: 600",
    ]
    with read_journal("night.db") as original, read_journal("copy.db") as copy:
        (run,) = original.runs()
        assert copy.calls(run.id) == original.calls(run.id)
    assert "1 passed" in output(sys.executable, "-m", "pytest", "test_report.py")
