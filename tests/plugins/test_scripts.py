import pytest

from cellbus import CallFailed, CallStarted, open_kernel
from cellbus.plugins.cells import cells
from cellbus.plugins.scripts import RunScript, scripts

from support import history

pytestmark = pytest.mark.anyio


async def outcome(source):
    async with open_kernel(scripts(), cells()) as kernel, kernel.open_run() as run:
        result = await run.call(RunScript(source=source, filename="job.py"))
    return result, len(await history(run, CallStarted)) - 1


@pytest.mark.parametrize(
    ("source", "result", "cells_run"),
    [
        ("", None, 0),
        ("x = 1\n# %% two\nx += 1\n#%%\nx\n# %% [markdown]\n# Notes\n", 2, 3),
        ("answer(1)\n# %%\n2", 1, 1),
        ("import sys; sys.exit()\n# %%\n2", None, 1),
        ("text = '''\n# %%\n'''\ntext", "\n# %%\n", 1),
        ("\ufeff# %% limit_s=0.1 may_fail=true\r\nwhile True: pass\r\n# %%\r\n3", 3, 2),
    ],
)
async def test_a_scripts_result_is_its_answer_or_else_its_last_value(source, result, cells_run):
    assert await outcome(source) == (result, cells_run)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "def f():\n    1 / 0\n# %%\nf()\n# %%\n3",
            '(?s)"job.py", line 4.*line 2, in f\n    1 / 0',
        ),
        ("1\n# %%\n\nx = = 2", '"job.py", line 4\n    x = = 2'),
        ("1\n# %% limit_s=soon\n2", "job.py, line 2: limit_s=soon"),
    ],
)
async def test_a_failure_stops_the_script_and_gives_the_line_in_the_file(source, message):
    with pytest.raises(CallFailed, match=message):
        await outcome(source)
