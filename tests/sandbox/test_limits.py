import pytest

from support import cell, cell_run, value

pytestmark = pytest.mark.anyio

SLEEPERS = "import subprocess\nkids = [subprocess.Popen(['sleep', '60']) for _ in range({})]"
FORKS = """
import os, time
for _ in range(3):
    if not os.fork():
        hog = b"x" * (60 << 20); time.sleep(60)
time.sleep(60)"""
ECHOES = "tool_call_batched([{{'tool': 'echo'}}] * {})"


@pytest.mark.parametrize(
    ("setting", "limit", "within", "beyond"),
    [
        ("max_memory_bytes", 100 << 20, "len(b'x' * (50 << 20))", "big = b'x' * (101 << 20)"),
        ("max_memory_bytes", 100 << 20, "import mmap; m = mmap.mmap(-1, 1 << 30)", FORKS),
        ("max_processes", 4, SLEEPERS.format(4), SLEEPERS.format(1)),
        ("max_processes", 4, "1", SLEEPERS.format(12) + "\nwhile True: pass"),
        (
            "max_open_files",
            40,
            "fs = [open('/dev/null') for _ in range(20)]",
            "[open('/dev/null') for _ in range(20)]",
        ),
        (
            "max_file_bytes",
            1000,
            "open('f', 'wb', 0).write(bytes(1000))",
            "open('f', 'ab', 0).write(b'x')",
        ),
        ("max_script_bytes", 100, "#" * 100, "#" + "é" * 50),
        ("max_output_bytes", 1000, "print('x' * 999)", "print('x' * 1000)"),
        ("max_output_bytes", 1000, "emit('a')", "while True: emit('a')"),
        ("max_value_bytes", 1000, "'x' * 990", "'x' * 1001"),
        ("max_value_bytes", 1000, "1", "a = [1]\nfor _ in range(60): a = [a, a]\nanswer(a)"),
        ("max_value_bytes", 1000, "1", "tools.echo(value='x' * 1001)"),
        ("max_calls_per_cell", 5, ECHOES.format(5), "for _ in range(6): tools.echo()"),
        ("max_calls_per_run", 5, ECHOES.format(4), ECHOES.format(2)),
        ("max_batch", 5, ECHOES.format(5), ECHOES.format(6)),
    ],
    ids=lambda each: each if str(each).startswith("max_") else "",
)
async def test_passing_a_limit_names_its_setting_and_the_session_goes_on(
    setting, limit, within, beyond
):
    async with cell_run(**{setting: limit}) as run:
        await value(run, "kept = 7")
        await value(run, within)
        result = await cell(run, beyond, limit_s=30)
        assert (result.status, setting in result.error) == ("limit", True)
        assert await value(run, "kept") == 7


async def test_catching_the_exception_gets_no_cell_past_a_limit():
    stubborn = "for _ in range(50):\n    try: {}\n    except BaseException: pass\n'done'"
    async with cell_run(
        max_calls_per_cell=3, max_memory_bytes=100 << 20, max_file_bytes=100
    ) as run:
        result = await cell(run, stubborn.format("tools.echo()"))
        assert (result.status, result.value, len(result.calls)) == ("limit", None, 3)
        assert (
            await cell(run, "hog = []\n" + stubborn.format("hog.append(b'x' * 2**22)"))
        ).status == "limit"
        result = await cell(run, stubborn.format("open('f', 'ab', 0).write(bytes(30))"))
        assert [file.size for file in result.files] == [100]
        raise_it = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))"
        assert "not allowed" in (await cell(run, raise_it)).error
