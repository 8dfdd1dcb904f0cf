"""Cells and handlers on other machines. It needs the extra `redis`: see docs/scaling.md."""

from ._proxy.redis.plugin import remote

__all__ = ["remote"]
