"""Values as strict JSON, and back.

JSON has no bytes, no NaN and only text keys, so these become one-key objects:
``{"$bytes": base64}``, ``{"$float": "nan"}`` and ``{"$dict": [[key, value], ...]}``.
A dict that uses one of those keys itself takes the ``$dict`` form, so nothing is ambiguous.
"""

import base64
import dataclasses
import enum
import hashlib
import json
import math
from collections.abc import Mapping, Set
from typing import Any

import attrs
from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

_AS_THEY_ARE = frozenset({str, int, bool, type(None)})
_TAGS = frozenset({"$bytes", "$float", "$dict"})
_ONLY_TEXT = frozenset({str})

# What `json.dumps` builds anew at each call, which takes longer than encoding a small message.
_chunks = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, json.JSONEncoder().default, json.encoder.encode_basestring_ascii,
    None, ":", ",", False, False, False,
)  # fmt: skip


def dumps(data: Any) -> str:
    """Compact, strict JSON in ASCII, for data that `encode` gave."""
    return "".join(_chunks(data, 0))


def encode(value: Any, *, sort: bool = False) -> Any:
    """Return `value` as JSON data. Sets are always sorted, and keys too with `sort`.

    Models and dataclasses become objects, and times, paths and the like become their usual
    text. Anything else raises `TypeError`.
    """
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, dict):
        if _ONLY_TEXT.issuperset(map(type, value)) and _TAGS.isdisjoint(value):
            return {
                key: item if type(item) in _AS_THEY_ARE else encode(item, sort=sort)
                for key, item in (sorted(value.items()) if sort else value.items())
            }
        pairs = [[encode(key), encode(item, sort=sort)] for key, item in value.items()]
        return {"$dict": sorted(pairs, key=dumps) if sort else pairs}
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"$float": repr(float(value))}
    if isinstance(value, (list, tuple)):
        return [encode(item, sort=sort) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted((encode(item, sort=sort) for item in value), key=dumps)
    if isinstance(value, (bytes, bytearray)):
        return {"$bytes": base64.b64encode(value).decode()}
    return encode(_simplify(value), sort=sort)


def _simplify(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.__pydantic_serializer__.to_python(value, by_alias=True, round_trip=True)
    if isinstance(value, (Mapping, Set)):
        return dict(value) if isinstance(value, Mapping) else set(value)
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    if hasattr(value, "tolist"):  # Arrays, and numpy's scalars.
        return value.tolist()
    try:
        return to_jsonable_python(value)
    except PydanticSerializationError:
        raise TypeError(
            f"A value of type {type(value).__name__} can't be sent or stored. "
            "Use plain data, a dataclass or a pydantic model."
        ) from None


def decode(data: Any) -> Any:
    """Return the plain Python data that `encode` stood for. A bad tag raises `ValueError`."""
    if type(data) is list:
        return [decode(item) for item in data]
    if type(data) is not dict:
        return data
    try:
        if len(data) == 1 and not _TAGS.isdisjoint(data):
            if "$bytes" in data:
                return base64.b64decode(data["$bytes"], validate=True)
            if "$float" in data:
                return float(data["$float"])
            return {_hashable(decode(key)): decode(item) for key, item in data["$dict"]}
    except TypeError as error:
        raise ValueError(f"Malformed {next(iter(data))} value: {error}") from None
    return {key: decode(item) for key, item in data.items()}


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if type(key) is list else key


def message_json(message: BaseModel) -> str:
    """The same as ``dumps(encode(message))``, and three times as fast for a flat message."""
    for value in message.__dict__.values():
        kind = type(value)
        if not (
            value.isascii()
            if kind is str
            else math.isfinite(value)
            if kind is float
            else kind in _AS_THEY_ARE
        ):
            return dumps(encode(message))
    return message.__pydantic_serializer__.to_json(message, by_alias=True, round_trip=True).decode()


def stated(message: BaseModel) -> Any:
    """A message's fields without their defaults, so that adding such a field changes no identity."""
    serializer = message.__pydantic_serializer__
    return serializer.to_python(message, exclude_defaults=True, by_alias=True, round_trip=True)


def digest(type_name: str, fields: Any) -> str:
    """The same for equal requests: a hash of their JSON, with keys and sets sorted."""
    text = f"{type_name} {dumps(encode(fields, sort=True))}"
    return hashlib.blake2s(text.encode(), digest_size=16).hexdigest()
