import os

import pytest

from cellbus import CallFailed, CallTool, Denied, LimitExceeded, open_kernel
from cellbus.plugins.files import files

pytestmark = pytest.mark.anyio


@pytest.fixture
async def use(tmp_path):
    space = tmp_path / "space"
    (space / "src").mkdir(parents=True)
    (space / "src/a.py").write_bytes(b"\xef\xbb\xbfone\r\nTwo\r\n")
    (space / "notes.md").write_text("two\n" + "a" * 60 + "!\n")
    (space / "image.png").write_bytes(b"two\xff\0")
    (space / "big.txt").write_text("x" * 2000)
    (tmp_path / "secret.md").write_text("two")
    (space / "link.md").symlink_to(tmp_path / "secret.md")
    (space / "up").symlink_to(tmp_path)
    os.mkfifo(space / "pipe")
    async with open_kernel(files(space, max_file_bytes=1000, search_limit_s=1)) as kernel:
        yield lambda name, **arguments: kernel.call(CallTool(name=name, arguments=arguments))


async def test_the_tools_read_the_workspace(use):
    assert await use("read_file", path="src/a.py") == "one\nTwo\n"
    assert await use("list_dir", path="src") == [{"name": "a.py", "type": "file", "size": 13}]
    assert await use("glob", pattern="**/*.{py,md}") == ["notes.md", "src/a.py"]
    assert await use("grep", pattern="^two", ignore_case=True) == [
        {"path": "notes.md", "line": 1, "text": "two"},
        {"path": "src/a.py", "line": 2, "text": "Two"},
    ]


async def test_no_path_or_link_leads_out(use, tmp_path):
    for path in ("../secret.md", str(tmp_path / "secret.md"), "link.md", "up/secret.md"):
        for name, more in (("read_file", {}), ("grep", {"pattern": "two"}), ("list_dir", {})):
            with pytest.raises(Denied, match="outside the workspace"):
                await use(name, path=path, **more)
    for pattern in ("../*", "/etc/*"):
        with pytest.raises(Denied):
            await use("glob", pattern=pattern)
    assert await use("glob", pattern="{up,..}/*.md") == []


async def test_what_cannot_be_read_says_why(use):
    for path, error, message in [
        ("nope.txt", CallFailed, "No such file"),
        ("image.png", CallFailed, "not UTF-8 text"),
        ("pipe", CallFailed, "not a file"),
        ("big.txt", LimitExceeded, "max_file_bytes"),
    ]:
        with pytest.raises(error, match=message):
            await use("read_file", path=path)
    with pytest.raises(CallFailed, match="not a regular expression"):
        await use("grep", pattern="(")


async def test_a_pattern_that_would_run_for_ever_is_stopped(use):
    with pytest.raises(LimitExceeded, match="search_limit_s"):
        await use("grep", pattern="(a|aa)+$")
