import threading

import pytest

import cellbus
from cellbus import CallCancelled, CallTool, CellPrinted, RunCell, blocking
from cellbus.plugins.cells import cells

from support import Tick, toolbox


def test_a_host_with_no_loop_can_call_watch_and_cancel(anyio_backend):
    before = set(threading.enumerate())
    with blocking.open_kernel(cells(), backend=anyio_backend) as kernel:
        kernel.load(toolbox)
        with kernel.events(Tick) as events:
            kernel.publish(Tick(number=3))
            assert next(events).event.number == 3
        with kernel.open_run() as run, run.events(CellPrinted) as events:
            handle = run.start(RunCell(code="x = 2; print('go')\nwhile True: pass"))
            assert next(events).event.text == "go\n"
            handle.cancel()
            with pytest.raises(CallCancelled):
                handle.result()
            assert kernel.get_run(run.id).call(RunCell(code="tools.echo(value=x)")).value == 2
    if anyio_backend == "asyncio":  # trio caches threads.
        for thread in set(threading.enumerate()) - before:
            if thread.name == "AnyIO worker thread":  # anyio tells these to end, and doesn't wait.
                thread.join(20)
            assert not thread.is_alive()


def test_the_bodys_exception_comes_out_as_it_is(anyio_backend):
    with pytest.raises(KeyError), blocking.open_kernel(backend=anyio_backend) as kernel:
        with kernel.open_run():
            raise KeyError


@pytest.mark.anyio
async def test_opening_it_on_a_running_loop_shows_the_right_call():
    with pytest.raises(RuntimeError, match=r"async with cellbus\.open_kernel"):
        with blocking.open_kernel():
            pass


def test_using_it_from_its_own_loop_fails_and_does_not_deadlock(anyio_backend):
    plugin = cellbus.Plugin("p")

    @cellbus.tool(plugin)
    async def wrong():
        kernel.call(CallTool(name="echo"))

    @cellbus.tool(plugin)
    def right():
        return kernel.call(CallTool(name="echo", arguments={"value": 1}))

    with blocking.open_kernel(plugin, toolbox, backend=anyio_backend) as kernel:
        with pytest.raises(cellbus.CallFailed, match=r"await kernel\.call"):
            kernel.call(CallTool(name="wrong"))
        assert kernel.call(CallTool(name="right")) == 1
