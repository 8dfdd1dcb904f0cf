"""A cell's values as JSON data, and back, in the format of `cellbus.bus.encode`."""

from __future__ import annotations

import base64
import datetime
import enum
import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

_TAGS = frozenset({"$bytes", "$float", "$dict"})
_MAX_DEPTH = 100
_SLICE = 1 << 20
_MAX_INT_BITS = 14_000  # Python refuses to read or write a longer one in decimal.


class TooLarge(ValueError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"The value is larger than max_value_bytes ({limit}).")


class Encoder:
    """Encodes one value, and gives up as soon as it is known to be too large.

    What isn't data becomes its `repr` if `lenient`, and otherwise raises `TypeError`.
    """

    def __init__(self, max_bytes: int, *, lenient: bool = False) -> None:
        self._max_bytes, self._left, self._lenient = max_bytes, max_bytes, lenient
        self._open: set[int] = set()

    def encode(self, value: Any) -> Any:
        kind = type(value)
        self._left -= len(value) + 2 if kind is str or kind is bytes else 4
        if self._left < 0:
            raise TooLarge(self._max_bytes)
        if kind is str or kind is bool or value is None:
            return value
        if kind is int:
            if value.bit_length() <= _MAX_INT_BITS:
                return value
            return self._refuse(f"<an integer of {value.bit_length()} bits>", "so long an integer")
        if kind is float:
            return value if math.isfinite(value) else {"$float": repr(value)}
        if kind is bytes:
            return {"$bytes": base64.b64encode(value).decode()}
        if id(value) in self._open or len(self._open) >= _MAX_DEPTH:
            return self._refuse("...", "data that holds itself, or is nested this deeply")
        self._open.add(id(value))
        encoded = self._encode_compound(value)
        self._open.remove(id(value))
        return encoded

    def _encode_compound(self, value: Any) -> Any:
        if isinstance(value, (dict, Mapping)):
            if all(type(key) is str and key not in _TAGS for key in value):
                return {self.encode(key): self.encode(item) for key, item in value.items()}
            return {"$dict": [[self._key(key), self.encode(item)] for key, item in value.items()]}
        if isinstance(value, (list, tuple)):
            return [self.encode(item) for item in value]
        if isinstance(value, (set, frozenset)):
            items = [self.encode(item) for item in value]
            numbers = all(type(item) in (int, float) for item in items)
            return sorted(items) if numbers else sorted(items, key=str)
        simpler = _simplify(value)
        if simpler is not value:
            return self.encode(simpler)
        return self._refuse(describe(value) if self._lenient else "", f"a {type(value).__name__}")

    def _key(self, key: Any) -> Any:
        if isinstance(key, (tuple, frozenset)):
            return [self._key(part) for part in key]
        encoded = self.encode(key)
        plain = type(encoded) is not dict or isinstance(key, (bytes, float))
        return encoded if plain else self._refuse(describe(key), f"a {type(key).__name__} as a key")

    def _refuse(self, stand_in: str, what: str) -> Any:
        if not self._lenient:
            raise TypeError(f"Only plain data can leave a cell, not {what}.")
        return self.encode(stand_in)


def _simplify(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    for plain in (str, int, float):
        if isinstance(value, plain):
            return plain(value)
    if isinstance(value, (bytes, bytearray)):
        return bytes(value)
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(type(value), "__dataclass_fields__"):
        fields = sys.modules["dataclasses"].fields(value)
        return {field.name: getattr(value, field.name) for field in fields}
    if type(value).__name__ in ("Decimal", "UUID"):
        return str(value)
    numpy = sys.modules.get("numpy")
    return value.item() if numpy and isinstance(value, numpy.generic) else value


def describe(value: Any) -> str:
    try:
        return repr(value)
    except Exception as error:
        return f"<a {type(value).__name__}, whose repr raised {type(error).__name__}>"


def decode(data: Any, depth: int = 0, special: Callable[[Any], Any] | None = None) -> Any:
    """The host reads workers' values with this too, so it refuses what it couldn't handle later.

    Workers give `special`, for the forms of bytes that only the host sends.
    """
    if depth > 2 * _MAX_DEPTH:
        raise ValueError("The value is nested too deeply.")
    depth += 1
    if type(data) is list:
        return [decode(item, depth, special) for item in data]
    if type(data) is not dict:
        return data
    if "$bytes" in data:
        return _from_base64(data["$bytes"]) if special is None else special(data)
    if "$float" in data:
        return float(data["$float"])
    if "$dict" in data:
        return {
            _hashable(decode(key, depth, special)): decode(item, depth, special)
            for key, item in data["$dict"]
        }
    return {key: decode(item, depth, special) for key, item in data.items()}


def _from_base64(text: str) -> bytes:
    """In slices, between which the host's other threads can run."""
    if type(text) is not str:
        raise TypeError("Bytes are written in base64.")
    return b"".join(base64.b64decode(text[n : n + _SLICE]) for n in range(0, len(text), _SLICE))


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if type(key) is list else key
