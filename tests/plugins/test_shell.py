import subprocess

import pytest

from cellbus import CallCancelled, CallFailed, CallTool, CellPrinted
from cellbus.plugins.shell import shell

from support import exists, tools_of, until

pytestmark = pytest.mark.anyio


@pytest.fixture
async def call(tmp_path):
    async with tools_of(shell(tmp_path, grace_s=0.1)) as call:
        yield call


async def test_a_command_works_in_the_workspace_alone(
    call, tmp_path, tmp_path_factory, monkeypatch
):
    (secret := tmp_path_factory.mktemp("outside") / "secret").write_text("hidden")
    (tmp_path / "link").symlink_to(secret)
    monkeypatch.setenv("SOME_KEY", "hidden")
    script = f"cat > made; cat link; echo x > {secret}; echo $SOME_KEY; exit 3"
    done = await call("shell", command=script, stdin="given")
    assert (done["exit_status"], done["stdout"]) == (3, "\n")
    assert done["stderr"].count("Permission denied") == 2
    assert ((tmp_path / "made").read_text(), secret.read_text()) == ("given", "hidden")


async def test_output_streams_and_cancelling_leaves_nothing(call):
    command = "trap '' INT TERM; setsid sleep 60 & echo $!; sleep 60"
    async with call.run.events() as events:
        handle = call.run.start(CallTool(name="shell", arguments={"command": command}))
        pid = int((await until(events, CellPrinted)).text)
    assert exists(pid)
    handle.cancel()
    with pytest.raises(CallCancelled):
        await handle.result()
    assert not exists(pid)


async def test_a_timeout_keeps_the_output(call):
    with pytest.raises(CallFailed, match="stopped after 1s. Its output ends: begun"):
        await call("shell", command="echo begun; sleep 60", timeout_s=1)


async def test_git_is_read_and_never_written(call, tmp_path):
    (tmp_path / "a").write_text("one\n")
    setup = "git init -q && git add . && git -c user.name=t -c user.email=t@example.com commit -qm First"
    subprocess.run(
        f"{setup} && git config core.fsmonitor 'touch ran'", shell=True, cwd=tmp_path, check=True
    )
    (tmp_path / "a").write_text("two\n")
    assert " M a" in await call("git_operations", operation="status")
    assert "-one\n+two" in await call("git_operations", operation="diff", paths=["a"])
    assert "First" in await call("git_operations", operation="log")
    for operation in ("show", "blame", "branch", "ls-files"):
        assert await call(
            "git_operations", operation=operation, paths=["a"] * (operation == "blame")
        )
    with pytest.raises(CallFailed, match="an option"):
        await call("git_operations", operation="diff", revision="--output=ran")
    assert not (tmp_path / "ran").exists()
