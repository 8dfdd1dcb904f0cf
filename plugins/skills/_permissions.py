"""What `allowed-tools` allows. None of this does I/O."""

import fnmatch
import posixpath
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any

import attrs

ALWAYS = ("read_skill_file", "run_skill_script", "propose_steps", "ask_user")
ONLY_IF_DECLARED = ("web_fetch", "web_search")  # They only read, but a URL can carry data out.
_OURS = {
    "read": ("read_file", "list_dir"),
    "ls": ("list_dir",),
    "glob": ("glob",),
    "grep": ("grep",),
    "write": ("file_write",),
    "edit": ("file_write", "apply_patch"),
    "multiedit": ("file_write", "apply_patch"),
    "bash": ("shell", "run_cell"),
    "webfetch": ("web_fetch",),
    "websearch": ("web_search",),
    "todowrite": ("todo",),
}


@attrs.frozen
class Permission:
    tool: str
    scope: str | None = None  # What stood in brackets after it.

    def __str__(self) -> str:
        return self.tool if self.scope is None else f"{self.tool}({self.scope})"

    def allows(self, tool: str, arguments: Mapping[str, Any]) -> bool:
        """A scope that can't be checked against a call allows nothing."""
        if not fnmatch.fnmatchcase(tool, self.tool):
            return False
        if self.scope is None:
            return True
        if isinstance(command := arguments.get("command"), str):
            prefix = re.sub(r"[: ]\*$", "", self.scope)
            is_one_command = not re.search(r"[;&|<>`$(){}\n\\]", command)
            extends = prefix != self.scope and command.startswith(f"{prefix} ")
            return is_one_command and (command == prefix or extends)
        if isinstance(url := arguments.get("url"), str):
            host = urllib.parse.urlsplit(url).hostname or ""
            return fnmatch.fnmatchcase(host, self.scope.removeprefix("domain:"))
        if isinstance(path := arguments.get("path"), str):
            path = posixpath.normpath(path)
            inside = not path.startswith(("/", ".."))
            return inside and fnmatch.fnmatchcase(path, posixpath.normpath(self.scope))
        return False


def read_permissions(declared: Any) -> tuple[Permission, ...]:
    """From text with spaces or commas between the names, or from a list of such."""
    items = declared if isinstance(declared, list) else [declared]
    if not all(isinstance(each, str) for each in items):
        raise ValueError("allowed-tools is not a list of names")
    found = []
    for name, scope in re.findall(r"([\w*.-]+)\s?(?:\(([^)]*)\)?)?", " ".join(items)):
        scope = None if scope.strip() in ("", "*") else scope.strip()
        ours = _OURS.get(name.lower()) or (name.removeprefix("mcp__").replace("__", "_"),)
        found += [Permission(tool, scope) for tool in ours if scope is None or tool != "run_cell"]
    return tuple(dict.fromkeys(found))
