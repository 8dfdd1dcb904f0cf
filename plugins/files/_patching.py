"""Applying a patch to the workspace: to all of its files, or to none."""

import contextlib
import os
from pathlib import Path

from cellbus.kernel import CallFailed, Context, LimitExceeded

from .._disk import write_draft
from ._diffs import Edit, parse, patched
from ._tools import FileSettings, reachable, read_text


def apply_patch(patch: str, ctx: Context) -> list[str]:
    """Change, create, rename or delete text files. If any part doesn't apply, nothing changes.

    Args:
        patch: A unified diff, with "--- a/PATH", "+++ b/PATH" and a few lines of context in each
            "@@" hunk. /dev/null stands for no file.
    """
    settings: FileSettings = ctx.settings
    if len(patch) > settings.max_file_bytes:
        raise LimitExceeded(f"The patch is over max_file_bytes ({settings.max_file_bytes}).")
    with ctx.state:  # Two patches to one file would each undo the other.
        texts: dict[Path, str | None] = {}
        modes: dict[Path, int] = {}
        try:
            report = [_plan(edit, texts, modes, ctx) for edit in parse(patch)]
            _commit(texts, modes)
        except CallFailed as error:
            raise CallFailed(f"Nothing was changed. {error}") from None
        except OSError as error:
            raise CallFailed(f"Nothing was changed. {error.filename}: {error.strerror}.") from None
    return report


def _plan(edit: Edit, texts: dict[Path, str | None], modes: dict[Path, int], ctx: Context) -> str:
    old, new = (None if name is None else reachable(name, ctx) for name in (edit.old, edit.new))
    if edit.old and old != new and (ctx.settings.workspace / edit.old).is_symlink():
        raise CallFailed(f"{edit.old} is a link, which a patch can't move or delete.")
    if (
        new is not None
        and new != old
        and (texts[new] is not None if new in texts else new.exists())
    ):
        raise CallFailed(f"{edit.new} exists already.")
    if old is None:
        before: str | None = ""
    else:
        before = texts[old] if old in texts else read_text(ctx.settings, edit.old or "", exact=True)
    if before is None:
        raise CallFailed(f"{edit.old} is gone by then.")
    after = patched(before, edit)
    if old is not None:
        texts[old] = None
    if new is None:
        if edit.hunks and after.strip("\ufeff"):
            raise CallFailed(f"{edit.old} has more in it than the patch deletes.")
        return f"deleted {edit.old}"
    texts[new] = after
    if old is not None and old.exists():
        modes[new] = old.stat().st_mode & 0o777
    if edit.executable is not None:
        modes[new] = modes.get(new, 0o644) & ~0o111 | 0o111 * edit.executable
    verb = "created" if old is None else "changed" if old == new else f"moved {edit.old} to"
    return f"{verb} {edit.new}"


def _commit(texts: dict[Path, str | None], modes: dict[Path, int]) -> None:
    """Write every draft, and only then swap them in. Whatever fails, the steps so far are undone."""
    originals = []
    with contextlib.ExitStack() as undo:
        drafts = {}
        for path, text in texts.items():
            if text is not None:
                for folder in reversed([each for each in path.parents if not each.exists()]):
                    folder.mkdir()
                    undo.callback(folder.rmdir)
                drafts[path] = write_draft(path, text.encode())
                undo.callback(drafts[path].unlink, missing_ok=True)
                if path in modes:
                    drafts[path].chmod(modes[path])
        for path in texts:
            if existed := path.exists():
                originals.append(path.rename(path.with_name(f".cellbus-{os.urandom(6).hex()}")))
                undo.callback(originals[-1].replace, path)
            if path in drafts:
                drafts[path].rename(path)
                if not existed:
                    undo.callback(path.unlink)
        undo.pop_all()
    for original in originals:
        original.unlink()
