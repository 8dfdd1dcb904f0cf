"""Packages for a run's cells."""

from cellbus.bus import Event
from cellbus.kernel import Request


class AddPackages(Request[dict[str, str]], kind="packages", cost={}):
    """Give this run's cells more packages, from their next cell on. No one is asked.

    The reply has the version of each that they now have, beside those of their Python.
    """

    requirements: tuple[str, ...]
    """Such as "pandas" or "polars>=1.20"."""

    def call_summary(self) -> str:
        return ", ".join(self.requirements)[:200]


class CheckPackages(Request[tuple[str, ...]], kind="header", cost={}, bookkeeping=True):
    """Ask which of these requirements this run's cells don't meet."""

    requirements: tuple[str, ...]
    python: str = ""
    """The versions of Python that are wanted, such as ">=3.11". If unmet, it is among the reply."""


class InstallProgressed(Event):
    """A step in installing packages, in a line for a person."""

    text: str
