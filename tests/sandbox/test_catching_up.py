"""A plain cell gets no twin of its own, and an older twin catches up by running it again."""

import builtins
import os
import random
import signal

import pytest

import cellbus
from cellbus import CellPrinted
from cellbus.plugins.cells import cells
from cellbus.sandbox import Cell, Options, OutputOnlyHost, Turn, open_pool
from cellbus.sandbox._child.plain import is_plain

from support import cell, cell_run, descendants, eventually, history, is_running, value

pytestmark = pytest.mark.anyio

DIE = "import os; os._exit(1)"
# A collection calls for a twin, and when one comes is a matter of chance.
COUNT_FORKS = (
    "import gc, os; gc.disable(); forks = []; os.register_at_fork(before=lambda: forks.append(0))"
)


@pytest.fixture
def anyio_backend():
    return "asyncio"  # All of this happens in the worker.


async def forks_after(run, *codes):
    """How many of these cells were followed by a twin."""
    before = await value(run, "forks.__len__()")
    for code in codes:
        await cell(run, code)
    return await value(run, "forks.__len__()") - before - 1


async def die(run):
    result = await cell(run, DIE)
    assert (result.state, result.restored_to) == ("restored", result.number - 1), result.lost
    return result


class Unhashable(type):
    __hash__ = None


def judge(code):
    circle = []
    circle.append(circle)
    namespace = {
        "__builtins__": vars(builtins),
        "n": 1,
        "text": "a b",
        "rows": [{"a": (1.5, None)}],
        "table": {"a": [1]},
        "thing": object(),
        "holder": {"a": [(object(),)]},
        "keyed": {object(): 1},
        "child": type("Child", (list,), {})(),
        "group": {1},
        "raw": b"",
        "circle": circle,
        "long": [0] * 10_000,
        "abs": print,
        "odd": Unhashable("Odd", (), {})(),
    }
    return is_plain(code, namespace, {"tools"})


@pytest.mark.parametrize(
    "code",
    [
        "1 + 1",
        "new = n * 2; del n",
        "rows[0]['a'] = table; rows.append(text.split())",
        "for k, v in table.items():\n  if v is not None: print(f'{k!r:>5}', len(v))",
        "sum(each for each in range(9)), [[i, c] for i, c in enumerate(text)], sorted(table.keys())",
    ],
)
def test_computing_on_built_in_data_is_plain(code):
    assert judge(code)


@pytest.mark.parametrize(
    "code",
    [
        *("thing", "thing = 1", "del holder", "keyed", "child", "group", "raw", "odd"),
        *("circle", "long", "abs(1)", "len = 1", "tools = 1", "__name__ = 'x'", "n()"),
        *("import os", "def f(): pass", "class A: pass", "lambda: 1", "await n", "n: int = 1"),
        *("try: 1\nexcept: pass", "with n: pass", "[1 async for _ in rows]", "(", r"'\d'"),
        *("open('x')", "id(n)", "hash(text)", "eval(text)", "sorted(rows, key=id)", "{1.5, n}"),
        *("rows.append", "n.real = 1", "text.format(n)", "text.encode(text)", "str(b'', text)"),
        *("zip(rows)", "str(zip(rows))", "(a for a in rows)", "max([], default=zip())"),
        *("table.keys() | rows", "[zip() for _ in rows]", "table.get(1, zip())", "text is 'a b'"),
        *("-" * 1500 + "1", "1" + " " * 2000),
    ],
    ids=lambda code: code[:30],
)
def test_all_that_might_act_or_come_out_otherwise_is_not(code):
    assert not judge(code)


@pytest.mark.parametrize("fatal", [DIE, "sum(range(10**12))"])
async def test_plain_cells_take_no_twin_and_are_not_lost_or_shown_again(fatal):
    async with cell_run(grace_s=0.02) as run:
        await value(run, f"{COUNT_FORKS}; log = []; alias = {{'log': log}}")
        assert await forks_after(run, "log.append(1)", "x = 2", "print(log); del x") == 0
        for n in (2, 3):
            await value(run, f"log += [{n}]; print({n})\ny = log")
            result = await cell(run, f"log.append(0)\n{fatal}", limit_s=0.5)
            assert (result.state, result.restored_to) == ("restored", result.number - 1)
            assert (result.stdout, len(result.lost)) == ("", 1)
        result = await cell(run, "[log, y is log is alias['log'], 'x' in globals()]")
        assert result.value == [[1, 2, 3], True, False]
        assert {*result.variables_changed} <= {"forks"}
    assert "".join(each.text for each in await history(run, CellPrinted)) == "[1]\n2\n3\n"


async def test_it_is_the_same_with_a_journal_and_chance_goes_on_from_where_it_was(tmp_path):
    async with cellbus.open_kernel(cells(), journal=tmp_path / "j.db") as kernel:
        async with kernel.open_run() as run:
            await value(run, f"{COUNT_FORKS}; import random, time; random.seed(1)")
            assert await forks_after(run, "a = 1", "b = random.random(), time.time()") == 1
            drawn = await value(run, "c = [a, b]; c")
            await die(run)
            expected = random.Random(1)
            assert drawn == [1, [expected.random(), drawn[1][1]]]
            assert await value(run, "[c, random.random()]") == [drawn, expected.random()]


MARK = "def mark(*_): open('marks', 'a').write('x'); seen.append(1)\nseen = []\n"
FINALIZED = "class Doomed:\n  def __del__(self): mark()\n"
LOUD = "class Loud:\n  write = mark\n  def flush(self): pass\n"


@pytest.mark.parametrize(
    ("setting", "code"),
    [
        (f"{FINALIZED}x = [Doomed()]", "x = 1"),
        (
            f"{FINALIZED}x = Doomed(); x.me = x; del x; gc.enable(); gc.set_threshold(5000)",
            "y = [[] for _ in range(9000)]",
        ),
        ("class Sly(int):\n  __add__ = mark\nx = Sly()", "x + 1"),
        ("import builtins; builtins.hex = mark", "hex(1)"),
        (f"{LOUD}import sys; sys.stdout = Loud()", "print(end='')"),
        ("import sys; sys.stdout.write = mark", "print(end='')"),
        (
            "import sys; sys.addaudithook(lambda e, a: e == 'exec' and 777 in a[0].co_consts and mark())",
            "x = 777",
        ),
        (
            "import sys; sys.setprofile(lambda f, e, a: a is bin and e == 'c_call' and mark())",
            "bin(1)",
        ),
    ],
    ids=["finalizer", "garbage", "operator", "builtin", "stream", "write", "audit", "profile"],
)
async def test_code_that_a_plain_looking_cell_sets_off_runs_once(run, setting, code):
    await value(run, f"{COUNT_FORKS}\n{MARK}{setting}")
    await value(run, code)
    await die(run)
    assert await value(run, "[open('marks').read(), seen]") == ["x", [1]]


async def test_what_a_signals_handler_did_between_cells_is_kept(run):
    code = "import signal; signal.signal(signal.SIGUSR1, mark); os.getpid()"
    worker = await value(run, f"{COUNT_FORKS}\n{MARK}{code}")
    await value(run, "1")
    os.kill(worker, signal.SIGUSR1)
    while not await value(run, "seen"):
        pass
    await die(run)
    assert await value(run, "[open('marks').read(), seen]") == ["x", [1]]


@pytest.mark.parametrize(
    "setting",
    [
        "import threading; threading.Thread(target=threading.Event().wait).start()",
        "import ctypes; c = ctypes.CDLL(None); c.pthread_create((ctypes.c_long * 1)(), None, c.pause, None)",
        "import subprocess; child = subprocess.Popen(['sleep', '60'])",
        "file = open('notes', 'w')",
        "import sqlite3; db = sqlite3.connect('db'); db.execute('create table t(a)')",
        "now = 1",
    ],
    ids=["thread", "native", "child", "file", "database", "borrowed"],
)
async def test_where_more_than_cells_can_change_things_each_cell_gets_a_twin(run, setting):
    await value(run, f"{COUNT_FORKS}\n{setting}")
    assert await forks_after(run, "x = 1", "x += 1") == 2
    await die(run)
    assert await value(run, "x") == 2


async def test_a_cell_that_fails_is_slow_or_changes_the_heap_gets_a_twin(run):
    await value(run, COUNT_FORKS)
    for code in ("x = 1; x / 0", "sum(range(30_000_000))", "big = 'x' * 2**25", "del big"):
        assert await forks_after(run, code) == 1, code
    await value(run, "y = context", context=5)
    await value(run, "1", context=6)
    await die(run)
    assert await value(run, "[x, y, context]") == [1, 5, 6]


async def test_a_twin_is_never_far_behind(run):
    await value(run, f"{COUNT_FORKS}; n = 0")
    assert 1 <= await forks_after(run, *["n += 1"] * 1100) < 30
    for _ in range(200):  # More than a socket takes at once.
        await value(run, f"n += 1  # {'é' * 1900}")
    await die(run)
    assert await value(run, "n") == 1300


@pytest.mark.parametrize("threshold", [0, 123, 10_000])
async def test_a_cells_setting_of_the_collector_outlasts_plain_cells_and_a_kill(run, threshold):
    await value(run, f"import gc; gc.set_threshold({threshold})")
    await value(run, "n = 1")
    assert await value(run, "gc.get_threshold()[0]") == threshold
    await value(run, "n = 2")
    await die(run)
    assert await value(run, "[n, gc.get_threshold()[0]]") == [2, threshold]


async def test_a_twin_that_was_killed_is_replaced_after_the_next_cell(run):
    worker, supervisor = await value(run, f"{COUNT_FORKS}; [os.getpid(), os.getppid()]")
    await value(run, "x = 1")
    twins = set(descendants(supervisor)) - {worker}
    for twin in twins:
        os.kill(twin, signal.SIGKILL)
    await eventually(lambda: not any(map(is_running, twins)))
    await value(run, "x += 1")
    await die(run)
    assert await value(run, "x") == 2


async def test_a_session_that_was_saved_and_loaded_catches_up_too(tmp_path):
    async with (
        cellbus.open_kernel(cells(max_sessions=1), journal=tmp_path / "j.db") as kernel,
        kernel.open_run() as run,
    ):
        await value(run, "log = []")
        await value(run, "log.append(1)")
        await value(run, "1", session="other")
        for n in (2, 3, 4):
            await value(run, f"log.append({n})")
        await die(run)
        assert await value(run, "log") == [1, 2, 3, 4]


async def test_a_move_that_fails_falls_back_to_a_twin_that_catches_up(tmp_path):
    async def run(code):
        await session.run(turn := Turn(Cell(code, 30), OutputOnlyHost(), 1000))
        return turn

    async with open_pool(Options(), [], spare=False) as pool:
        session = pool.new_session()
        odd = "class Odd:\n  def __reduce__(self): return os._exit, (3,)\nodd = Odd()"
        await run(f"{COUNT_FORKS}; log = []\n{odd}")
        await run("log.append(1)")
        session.use_environment(tmp_path)
        turn = await run("[log, len(forks)]")
        assert "but can't" in turn.setback.lost[0]
        # It has seen the two forks that made it after the first cell, and one of its own.
        assert (turn.value, turn.setback.after_cell) == ([[1], 3], 2)


async def test_any_mix_of_cells_and_kills_leaves_what_python_alone_would():
    steps = [
        "log.append({n})",
        "table[{n} % 7] = log[-2:]; total += {n}",
        "log, other = other, log",
        "other.extend(len(v) for v in table.values())\ndel other[9:]",
        "for row in table.values(): row.append(total)",
        "total += 1; table['none']",
        "total += chance.randrange(9)",
        "total = int(numpy.arange(total % 50).sum())",
    ]
    start = "import numpy, random; chance = random.Random(2); log = []; other = []; table = {}; total = 0"
    state, chance, expected = "repr([log, other, table, total])", random.Random(3), {}
    exec(start, expected)
    async with cell_run() as run:
        await value(run, start)
        for n in range(120):
            code = chance.choice(steps).format(n=n)
            if (await cell(run, code)).status == "ok":
                exec(code, expected)
            else:
                with pytest.raises(KeyError):
                    exec(code, expected)
            if chance.random() < 0.15:
                await die(run)
                assert await value(run, state) == eval(state, expected)
