"""JSON for frozen dataclasses. Decoding builds only the types that the annotations name, and evaluates nothing."""

import dataclasses
import enum
import functools
import hashlib
import json
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from cutlass_backend.errors import FormatError

T = TypeVar("T")

_hints = functools.cache(typing.get_type_hints)


def stored_as(name: str) -> dict[str, str]:
    """Metadata for a dataclass field whose name in JSON differs from its name in Python."""
    return {"stored_as": name}


@functools.cache
def _field_names(kind: type) -> dict[str, str]:
    """Maps each field's name in JSON to its name in Python."""
    return {field.metadata.get("stored_as", field.name): field.name for field in dataclasses.fields(kind)}


def plain(value: Any) -> Any:
    """`value` as dicts, lists and scalars."""
    if dataclasses.is_dataclass(value):
        kind: type = type(value)
        return {stored: plain(getattr(value, name)) for stored, name in _field_names(kind).items()}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def typed(kind: Any, data: Any) -> Any:
    """The inverse of `plain`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # only ever `X | None`
        return None if data is None else typed(arguments[0], data)
    if origin is tuple and isinstance(data, list):
        return tuple(typed(arguments[0], item) for item in data)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(data, dict):
        hints, names = _hints(kind), _field_names(kind)
        return kind(**{names[stored]: typed(hints[names[stored]], item) for stored, item in data.items()})
    if type(data) is kind:
        return data
    if origin is None and (issubclass(kind, enum.Enum | Path) or (kind is float and type(data) is int)):
        return kind(data)
    raise TypeError(f"expected {kind}, found {type(data).__name__}")


def dumps(value: Any) -> bytes:
    return json.dumps(plain(value), separators=(",", ":")).encode()


def loads(kind: type[T], text: bytes) -> T:
    try:
        return typing.cast(T, typed(kind, json.loads(text)))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise FormatError(f"not a valid {kind.__name__}: {error}") from error


def digest(*values: Any) -> str:
    """A name for the content of `values`."""
    return hashlib.sha256(dumps(values)).hexdigest()[:32]
