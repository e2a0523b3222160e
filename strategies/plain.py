"""Dataclasses to and from plain JSON or TOML data, with errors that name the place."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import sys
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, overload

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    Json: TypeAlias = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None
else:
    Json = object  # which `from_plain` passes through
Table = dict[str, Json]
T = TypeVar("T")

_SCALAR_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


class DataError(ValueError):
    """Data does not have the shape that its type declares."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The tail of an error about an unknown word: the nearest right one, or all of them."""
    choices = sorted(choices)
    folded = {choice.casefold(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.casefold(), folded, n=1):
        return f"did you mean {folded[nearest[0]]!r}?"
    return f"expected one of: {', '.join(choices)}"


@overload
def to_plain(value: DataclassInstance) -> Table: ...
@overload
def to_plain(value: object) -> Json: ...
def to_plain(value: object) -> object:
    """Fields left at their default are omitted, so a stored value shows only what matters."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        tag = getattr(value, "TYPE", None)
        return ({"type": tag} if tag else {}) | {
            field.name: to_plain(item)
            for field in dataclasses.fields(value)
            if (item := getattr(value, field.name)) != _default(field)
        }
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return value


def from_plain(kind: type[T], data: object, place: str = "") -> T:
    """Build a `kind` from plain data. `place` is the path to `data`, for error messages."""
    return typing.cast(T, _decode(kind, data, place))


def _default(field: dataclasses.Field[object]) -> object:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _fail(place: str, problem: str) -> DataError:
    return DataError(f"{place}: {problem}" if place else problem)


def _expect(data: object, kind: type[T], name: str, place: str) -> T:
    if not isinstance(data, kind) or (isinstance(data, bool) and kind is not bool):
        raise _fail(place, f"expected {name}, got {data!r:.60}")
    return data


def _decode(kind: Any, data: object, place: str) -> object:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if kind in (Json, Any):
        return data
    if origin in (types.UnionType, typing.Union):
        return _decode_union(args, data, place)
    if origin is Literal:
        if data not in args:
            raise _fail(place, f"unknown value {data!r:.60}; {suggestion(str(data), map(str, args))}")
        return data
    if origin in (tuple, list):
        data = data if isinstance(data, tuple) else _expect(data, list, "a list", place)
        kinds = args[:1] * len(data) if origin is list or args[-1] is ... else args
        if len(kinds) != len(data):
            raise _fail(place, f"expected {len(kinds)} items, got {len(data)}")
        return origin(_decode(kinds[index], item, f"{place}[{index}]") for index, item in enumerate(data))
    if origin in (dict, Mapping):
        table = _expect(data, dict, "a table", place)
        return {key: _decode(args[1], item, f"{place}.{key}") for key, item in table.items()}
    if dataclasses.is_dataclass(kind):
        return _decode_dataclass(kind, data, place)
    value = _expect(data, int if kind is float and type(data) is int else kind, _SCALAR_NAMES[kind], place)
    if kind is float and not abs(value) <= sys.float_info.max:
        raise _fail(place, f"expected a finite number, got {data!r:.60}")
    return kind(data)


def _decode_union(kinds: tuple[object, ...], data: object, place: str) -> object:
    if data is None and type(None) in kinds:
        return None
    errors = []
    for kind in kinds:
        if kind is not type(None):
            try:
                return _decode(kind, data, place)
            except DataError as error:
                errors.append(error)
    raise errors[-1]


_hints = functools.cache(typing.get_type_hints)


def _decode_dataclass(kind: Any, data: object, place: str) -> object:
    data = dict(_expect(data, dict, "a table", place))
    if hasattr(kind, "subtype"):
        try:
            kind = kind.subtype(data.pop("type", None))
        except DataError as error:
            raise _fail(place, str(error)) from None
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for key in data:
        if key not in fields:
            raise _fail(place, f"unknown key {key!r}; {suggestion(key, fields)}")
    for name, field in fields.items():
        if name not in data and _default(field) is dataclasses.MISSING:
            raise _fail(place, f"the key {name!r} is missing")
    hints, prefix = _hints(kind), f"{place}." if place else ""
    values = {key: _decode(hints[key], item, prefix + key) for key, item in data.items()}
    try:
        return kind(**values)
    except ValueError as error:
        raise _fail(place, str(error)) from None
