"""Reading, searching and writing files. All of this blocks."""

import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, TypedDict

from pydantic import DirectoryPath, Field, PositiveFloat, PositiveInt, field_validator

from cellbus.bus import Message
from cellbus.kernel import CallFailed, Context, Denied, LimitExceeded

from .._disk import inside, replace_file

_MAX_LINE_CHARS = 500


class FileSettings(Message):
    harmless_keys: ClassVar = ("max_", "search_limit_s")
    hidden_keys: ClassVar = ("workspace",)

    workspace: DirectoryPath = Field(default=Path(), validate_default=True)
    max_file_bytes: PositiveInt = 32 << 20
    max_copy_bytes: PositiveInt = 1 << 30
    max_results: PositiveInt = 100_000
    search_limit_s: PositiveFloat = 60

    @field_validator("workspace")
    @classmethod
    def _resolve(cls, workspace: Path) -> Path:
        return workspace.resolve()


class Entry(TypedDict):
    name: str
    type: str
    size: int


class Match(TypedDict):
    path: str
    line: int
    text: str


def read_file(path: str, ctx: Context) -> str:
    """Return the text of a UTF-8 file.

    Args:
        path: Relative to the workspace.
    """
    reachable(path, ctx)
    return read_text(ctx.settings, path)


def file_write(path: str, content: str, ctx: Context) -> str:
    """Create or replace a text file, and any folders that it needs.

    Args:
        path: Relative to the workspace.
    """
    data = content.encode()
    return f"Wrote {len(data)} bytes to {write_bytes(path, data, ctx)}."


def write_bytes(path: str, data: bytes, ctx: Context) -> Path:
    settings: FileSettings = ctx.settings
    target = reachable(path, ctx)
    if len(data) > settings.max_file_bytes:
        raise LimitExceeded(f"The content is over max_file_bytes ({settings.max_file_bytes}).")
    try:
        with ctx.state:
            replace_file(target, data)
    except OSError as error:
        raise CallFailed(f"Can't write {path!r}: {error.strerror}.") from None
    return target.relative_to(settings.workspace)


def reachable(path: str, ctx: Context) -> Path:
    """Where a path leads, provided that is in the workspace, and no part of the journal."""
    target = inside(ctx.settings.workspace, path)
    if _is_of_the_journal(target, ctx):
        raise Denied(f"{path!r} is the journal.")
    return target


def _is_of_the_journal(path: Path, ctx: Context) -> bool:
    return ctx.journal is not None and f"{path}-".startswith(f"{ctx.journal}-")


def list_dir(ctx: Context, path: str = ".") -> list[Entry]:
    """List a folder, by name. Each entry has a name, a type (file, dir, link, other) and a size.

    Args:
        path: Relative to the workspace.
    """
    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "link"}
    entries: list[Entry] = []
    try:
        with os.scandir(inside(ctx.settings.workspace, path)) as found:
            for each in found:
                info = each.stat(follow_symlinks=False)
                kind = kinds.get(stat.S_IFMT(info.st_mode), "other")
                entries.append(Entry(name=each.name, type=kind, size=info.st_size))
                _check_count(ctx.settings, entries)
    except OSError as error:
        raise CallFailed(f"Can't list {path!r}: {error.strerror}.") from None
    return sorted(entries, key=lambda entry: entry["name"])


def glob(pattern: str, ctx: Context) -> list[str]:
    """Return the paths of the files that match, sorted.

    Args:
        pattern: Such as "**/*.py" or "*.{md,txt}". A hidden name matches only a pattern with its dot.
    """
    return _find(ctx.settings, pattern, ".")


def grep(
    pattern: str, ctx: Context, path: str = ".", glob: str = "**/*", ignore_case: bool = False
) -> list[Match]:
    """Return the path, number and text of each line that matches. Files that aren't text are skipped.

    Args:
        pattern: A regular expression.
        path: The file or folder to search.
        glob: Which of the folder's files to search.
    """
    import regex  # Unlike `re`, it can time out, and it lets the event loop run meanwhile.

    settings: FileSettings = ctx.settings
    try:
        search = regex.compile(pattern, regex.IGNORECASE if ignore_case else 0).search
    except regex.error as error:
        raise CallFailed(f"{pattern!r} is not a regular expression: {error}.") from None
    matches: list[Match] = []
    give_up = time.monotonic() + settings.search_limit_s
    try:
        for name, text in _texts(settings, path, glob):
            if ctx.journal and _is_of_the_journal(inside(settings.workspace, name), ctx):
                continue
            for number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
                if search(line, timeout=max(give_up - time.monotonic(), 0), concurrent=True):
                    cut = " [line cut]" if len(line) > _MAX_LINE_CHARS else ""
                    matches.append(Match(path=name, line=number, text=line[:_MAX_LINE_CHARS] + cut))
                    _check_count(settings, matches)
    except TimeoutError:
        limit_s = settings.search_limit_s
        raise LimitExceeded(f"The search passed search_limit_s ({limit_s:g}s).") from None
    return matches


class _NotText(CallFailed):
    pass


def _texts(settings: FileSettings, path: str, pattern: str) -> Iterator[tuple[str, str]]:
    start = inside(settings.workspace, path)
    if not start.is_dir():
        yield str(start.relative_to(settings.workspace)), read_text(settings, path)
        return
    for name in _find(settings, pattern, path):
        try:
            yield name, read_text(settings, name)
        except (_NotText, LimitExceeded):
            continue


def read_text(settings: FileSettings, path: str, *, exact: bool = False) -> str:
    """With `exact`, it keeps its line endings and any byte order mark."""
    resolved = inside(settings.workspace, path)
    try:
        info = resolved.stat()
        if not stat.S_ISREG(info.st_mode):
            raise CallFailed(f"{path!r} is not a file.")
        if info.st_size > settings.max_file_bytes:
            raise LimitExceeded(f"{path!r} is over max_file_bytes ({settings.max_file_bytes}).")
        text = resolved.read_bytes().decode() if exact else resolved.read_text("utf-8-sig")
    except OSError as error:
        raise CallFailed(f"Can't read {path!r}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise _NotText(f"{path!r} is not UTF-8 text: see byte {error.start}.") from None
    if "\0" in text:
        raise _NotText(f"{path!r} is binary, not UTF-8 text.")
    return text


def _find(settings: FileSettings, pattern: str, folder: str) -> list[str]:
    import wcmatch.glob

    pattern = pattern.removeprefix(f"{settings.workspace}/")
    if pattern.startswith("/") or ".." in Path(pattern).parts:
        raise Denied(f"{pattern!r} leads outside the workspace.")
    root = inside(settings.workspace, folder)
    flags = wcmatch.glob.GLOBSTAR | wcmatch.glob.BRACE | wcmatch.glob.NODIR
    found: list[str] = []
    for name in wcmatch.glob.iglob(pattern, flags=flags, root_dir=root):
        path = Path(os.path.normpath(root / name))
        within = (each.is_relative_to(settings.workspace) for each in (path, path.resolve()))
        if path.is_file() and all(within):
            found.append(str(path.relative_to(settings.workspace)))
            _check_count(settings, found)
    return sorted(found)


def _check_count(settings: FileSettings, results: list[Any]) -> None:
    if len(results) > settings.max_results:
        raise LimitExceeded(f"There are over max_results ({settings.max_results}). Ask for fewer.")
