import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import cell_run, descendants, eventually, exists, is_running, value

pytestmark = pytest.mark.anyio

SCATTER = """
import os, subprocess, time
plain = subprocess.Popen(["sleep", "60"]).pid
apart = subprocess.Popen(["sleep", "60"], start_new_session=True).pid
daemon = subprocess.check_output("setsid sleep 60 >/dev/null 2>&1 & echo $!", shell=True)
os.makedirs("locked/deep"); os.chmod("locked", 0)
[os.getcwd(), os.getpid(), os.getppid(), plain, apart, int(daemon)]"""


@pytest.fixture
def temp(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("unconfined", [False, True])
async def test_nothing_outlives_its_session(unconfined, temp):
    async with cell_run(unconfined=unconfined) as run:  # Lets the back end open what it keeps.
        await value(run, "1")
    fds, before = len(os.listdir("/proc/self/fd")), descendants(os.getpid())
    async with cell_run(unconfined=unconfined) as run:
        scratch, *pids = await value(run, SCATTER)
        assert all(map(is_running, pids))
        await run.aclose()
        assert not Path(scratch).exists()
        await eventually(lambda: not any(map(exists, pids)))
    assert (len(os.listdir("/proc/self/fd")), descendants(os.getpid())) == (fds, before)
    assert not list(temp.iterdir())


HOST = f"""
import json, os, sys, time, anyio, cellbus
from cellbus.plugins.cells import cells
async def main():
    async with cellbus.open_kernel(cells()) as kernel, kernel.open_run() as run:
        await run.call(cellbus.RunCell(code={SCATTER!r}))
        run.start(cellbus.RunCell(code="sum(range(10**12))"))
        holder = os.fork()  # It keeps the host's sockets open.
        if not holder:
            sys.stdin.read()
            os._exit(0)
        print(json.dumps(holder), flush=True)
        await anyio.sleep(60)
anyio.run(main, backend=sys.argv[1])
"""


async def test_everything_dies_within_two_seconds_of_the_hosts_sigkill(anyio_backend, temp):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", HOST, anyio_backend], **pipes
    ) as host:
        holder = json.loads(host.stdout.readline())
        family = set(descendants(host.pid)) - {holder}
        assert len(family) >= 6
        host.kill()
        await eventually(lambda: not any(map(is_running, family)), within_s=2)
    assert not list(temp.iterdir())


async def test_a_scratch_folder_left_by_a_crash_is_cleared_and_a_live_one_is_not(temp):
    stale = temp / f"cellbus-scratch-{os.getuid()}-old"
    (stale / "123").mkdir(parents=True)
    async with cell_run() as first:
        await value(first, "open('mine', 'w').close()")
        assert not stale.exists()
        async with cell_run() as second:
            await value(second, "1")
        assert await value(first, "open('mine').read()") == ""
