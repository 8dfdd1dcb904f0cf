import os

import pytest
from hypothesis import HealthCheck, settings

import cellbus
from cellbus.plugins.cells import cells

from support import toolbox

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def _own_home(tmp_path_factory, monkeypatch):
    """No test sees the real user's configuration, state or keys."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(home))
    for name in list(os.environ):
        if name.startswith(("XDG_", "CELLBUS_", "OPENAI_", "ANTHROPIC_")):
            monkeypatch.delenv(name)


@pytest.fixture
async def run():
    """A run in a kernel that has cells and the toolbox."""
    async with cellbus.open_kernel(toolbox, cells()) as kernel, kernel.open_run() as run:
        yield run
