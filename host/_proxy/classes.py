"""Finding a message's class from its name, among those that have been imported."""

from typing import TypeVar

from cellbus.bus import Message

M = TypeVar("M", bound=Message)


def family(base: type[M]) -> list[type[M]]:
    """A class, and then all that derive from it."""
    found = [base]
    for cls in found:
        found.extend(cls.__subclasses__())
    return found


def classes_named(base: type[M], name: str) -> list[type[M]]:
    """The newest first."""
    return [cls for cls in reversed(family(base)) if cls.__type_name__ == name]
