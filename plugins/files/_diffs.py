"""Reading a patch, and applying its hunks to text. None of this does I/O.

Models miscount a hunk's lines, which the libraries for unified diffs refuse. So a hunk is found by
its text, and its line number only chooses among equal places.
"""

import codecs
import difflib
import re
from collections.abc import Iterator

import attrs

from cellbus.kernel import CallFailed

_EXAMPLE = "Write a unified diff:\n--- a/PATH\n+++ b/PATH\n@@ -1,2 +1,2 @@\n kept\n-old\n+new"
_NUMBERS = re.compile(r"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_STARRED = re.compile(r"\*\*\* (Add File|Delete File|Update File|Move to): *(.+?) *")
_LINES = re.compile(r"[^\n]*\n|[^\n]+")


@attrs.define
class Hunk:
    line: int | None = None  # How many of the old file's lines come before it.
    below: str = ""  # In the starred form, a line that comes before it.
    counts: tuple[int, int] | None = None
    rows: list[str] = attrs.Factory(list)  # Each starts with " ", "-" or "+".
    final_newline: bool | None = None

    def side(self, mark: str) -> list[str]:
        return [row[1:] for row in self.rows if row[0] in (" ", mark)]


@attrs.define
class Edit:
    """Without `old` it creates a file, and without `new` it deletes one."""

    old: str | None
    new: str | None
    hunks: list[Hunk] = attrs.Factory(list)
    executable: bool | None = None


def parse(patch: str) -> list[Edit]:
    """Read a unified diff, or the form that starts with ``*** Begin Patch``."""
    patch = patch.removeprefix("\ufeff").replace("\r\n", "\n").strip("\n")
    if fenced := re.fullmatch(r"\s*```\w*\n(.*)\n```\s*", patch, re.S):
        patch = fenced[1]
    lines = patch.split("\n")
    edits = list(_starred(lines) if any(map(_STARRED.fullmatch, lines)) else _unified(lines))
    if not edits:
        raise CallFailed(f"This names no file. {_EXAMPLE}")
    for edit in edits:
        for hunk in edit.hunks:
            _drop_padding(hunk)
        edit.hunks = [hunk for hunk in edit.hunks if hunk.rows]
        if edit.old == edit.new and not edit.hunks and edit.executable is None:
            raise CallFailed(f"The patch has no hunk for {edit.old}. {_EXAMPLE}")
    return edits


def _drop_padding(hunk: Hunk) -> None:
    """Empty lines at a hunk's end may only separate it from the next."""
    while hunk.rows and hunk.rows[-1] == "\0":
        hunk.rows.pop()
    hunk.rows = [" " if row == "\0" else row for row in hunk.rows]


def _add_row(edit: Edit, line: str, number: int) -> None:
    if not edit.hunks or line[:1] not in ("", " ", "-", "+", "\\"):
        raise CallFailed(f"Line {number} of the patch makes no sense: {line[:200]!r}. {_EXAMPLE}")
    hunk = edit.hunks[-1]
    if line.startswith("\\"):  # "No newline at end of file", of the row before.
        hunk.final_newline = bool(hunk.rows) and hunk.rows[-1][0] == "-"
    else:
        hunk.rows.append(line or "\0")


def _starred(lines: list[str]) -> Iterator[Edit]:
    edit = None
    for number, line in enumerate(lines, 1):
        if header := _STARRED.fullmatch(line):
            verb, path = header.groups()
            if verb == "Move to" and edit is not None:
                edit.new = path
            else:
                old, new = (None if verb == each else path for each in ("Add File", "Delete File"))
                yield (edit := Edit(old, new, [Hunk()]))
        elif edit is None or line.startswith(("*** End ", "*** Begin ")):
            continue
        elif line.startswith("@@"):
            edit.hunks.append(Hunk(below=_NUMBERS.sub("", line).strip("@ ")))
        else:
            _add_row(edit, line, number)


def _unified(lines: list[str]) -> Iterator[Edit]:
    edit, named = None, False
    rows = enumerate(zip(lines, [*lines[1:], ""], [*lines[2:], "", ""], strict=False), 1)
    for number, (line, second, third) in rows:
        if line.startswith("diff --git "):
            names = line.removeprefix("diff --git ")
            path = _path(names[len(names) // 2 + 1 :])  # Right, unless a rename says otherwise.
            yield (edit := Edit(path, path))
            named = False
        elif line.startswith("--- ") and second.startswith("+++ ") and third.startswith("@@"):
            if edit is None or named or edit.hunks:
                yield (edit := Edit(None, None))
            edit.old, edit.new, named = _path(line[4:]), _path(second[4:]), True
            if edit.old and edit.new and edit.old == f"{edit.new}.orig":
                edit.old = edit.new
            next(rows)
        elif edit is None or line.startswith("diff "):
            continue
        elif line.startswith("@@"):
            edit.hunks.append(_hunk(line))
        elif not edit.hunks:
            _read_git_header(edit, line)
        elif line == "-- " and edit.hunks[-1].counts == _counted(edit.hunks[-1]):
            return  # The signature of a mailed patch.
        else:
            _add_row(edit, line, number)


def _counted(hunk: Hunk) -> tuple[int, int]:
    return len(hunk.side("-")), len(hunk.side("+"))


def _hunk(header: str) -> Hunk:
    if (found := _NUMBERS.match(header)) is None:
        return Hunk()
    start, old, new = (int(each or 1) for each in found.groups())
    return Hunk(line=max(start - 1, 0) if old else start, counts=(old, new))


def _read_git_header(edit: Edit, line: str) -> None:
    if line.startswith(("GIT binary patch", "Binary files ", "copy from ")) or line.endswith(
        ("mode 120000", "mode 160000")
    ):
        raise CallFailed(f"Only text files can be patched, so not: {line[:200]}")
    if line.startswith(("new file mode ", "new mode ")):
        edit.executable = line.endswith("755")
    if line.startswith("new file mode "):
        edit.old = None
    elif line.startswith("deleted file mode "):
        edit.new = None
    elif line.startswith("rename from "):
        edit.old = _unquoted(line.removeprefix("rename from "))
    elif line.startswith("rename to "):
        edit.new = _unquoted(line.removeprefix("rename to "))
    elif line[:1] in ("+", "-", " "):
        raise CallFailed(f"{line[:200]!r} comes before any @@ line. {_EXAMPLE}")


def _unquoted(name: str) -> str:
    if not name.startswith('"'):
        return name
    return codecs.decode(name.strip('"').encode(), "unicode_escape").encode("latin-1").decode()


def _path(text: str) -> str | None:
    name = _unquoted(text.partition("\t")[0].strip())
    return None if name == "/dev/null" else re.sub(r"^[ab]/", "", name)


def patched(text: str, edit: Edit) -> str:
    """Lines that stay keep their bytes, and new ones end as the file's first line does."""
    mark = "\ufeff" * text.startswith("\ufeff")
    lines = _LINES.findall(text.removeprefix(mark))
    newline = "\r\n" if lines and lines[0].endswith("\r\n") else "\n"
    final_newline = not lines or lines[-1].endswith("\n")
    if not final_newline:
        lines[-1] += newline
    bare, result, done = [line.rstrip() for line in lines], [], 0
    for number, hunk in enumerate(edit.hunks, 1):
        at = _locate(bare, hunk, done, f"Hunk {number} of {edit.old or edit.new}")
        result += lines[done:at]
        for row in hunk.rows:
            if row[0] != "-":
                result.append(lines[at] if row[0] == " " else row[1:].lstrip(mark) + newline)
            at += row[0] != "+"
        done = at
        if done == len(lines) and hunk.final_newline is not None:
            final_newline = hunk.final_newline
    whole = "".join([*result, *lines[done:]])
    return mark + (whole if final_newline else whole.removesuffix("\n").removesuffix("\r"))


def _locate(lines: list[str], hunk: Hunk, start: int, name: str) -> int:
    old = [line.lstrip("\ufeff").rstrip() for line in hunk.side("-")]
    if hunk.below:
        anchors = (n for n in range(start, len(lines)) if lines[n].strip().startswith(hunk.below))
        if (anchor := next(anchors, None)) is None:
            raise CallFailed(f"{name} comes below {hunk.below!r}, which isn't there.")
        start = anchor + (not old)
    if not old:
        at = start if hunk.below else len(lines) if hunk.line is None else hunk.line
        if not start <= at <= len(lines):
            raise CallFailed(f"{name} adds after line {at}, which is out of order or past the end.")
        return at
    if (
        hunk.line is not None
        and hunk.line >= start
        and lines[hunk.line : hunk.line + len(old)] == old
    ):
        return hunk.line
    text, wanted = ("\n" + "\n".join(each) + "\n" for each in (lines[start:], old))
    if (first := text.find(wanted)) < 0:
        raise CallFailed(f"{name} doesn't apply. {_why_not(lines, old, start)}")
    at = start + text.count("\n", 0, first)
    if not hunk.below and (second := text.find(wanted, first + 1)) >= 0:
        other = start + text.count("\n", 0, second)
        raise CallFailed(f"{name} fits at lines {at + 1} and {other + 1}. Give it more context.")
    return at


def _why_not(lines: list[str], old: list[str], start: int) -> str:
    """Say where the closest place first differs."""
    places = [n for n in range(len(lines)) if lines[n] == old[0]][:100]
    if not places:
        near = difflib.get_close_matches(old[0][:200], [each[:200] for each in lines[:5000]], 1)
        return f"The file has no line {old[0]!r}." + "".join(f" It has {n!r}." for n in near)

    def agreeing(at: int) -> int:
        pairs = zip(old, lines[at : at + len(old)], strict=False)
        return next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(old), len(lines) - at))

    at = max(places, key=agreeing)
    if (count := agreeing(at)) == len(old):
        return f"It fits at line {at + 1}, but the hunk before it ends at line {start}."
    found = repr(lines[at + count]) if at + count < len(lines) else "its end"
    return f"At line {at + count + 1} it expects {old[count]!r}, and the file has {found}."
