"""Values to try for an option, from its type, its bounds and what validation compares it with."""

from __future__ import annotations

import dataclasses
import enum
import types
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vllm_harness.inside.engine.settings import plain
from vllm_harness.strategies.engine.option_space import MADE_UP

_SIZES = (2, 1, 4, 3, 8, 16, 64, 100, 1024)
_FRACTIONS = (0.5, 0.1, 1.0, 2.0)
_HUGE = 100_003
_BOUNDS = ("ge", "gt", "le", "lt")


def alternatives(hint: Any) -> Iterator[Any]:
    """The members of a union, without `None` and annotations."""
    origin = typing.get_origin(hint)
    if origin is typing.Annotated:
        yield from alternatives(typing.get_args(hint)[0])
    elif origin in (typing.Union, types.UnionType):
        for member in typing.get_args(hint):
            yield from alternatives(member)
    elif hint is not type(None):
        yield hint


def config_class(hint: Any) -> type | None:
    return next(
        (item for item in alternatives(hint) if isinstance(item, type) and dataclasses.is_dataclass(item)),
        None,
    )


def bounds_of(hint: Any, field: dataclasses.Field[Any] | None) -> dict[str, float]:
    """pydantic's `ge`, `gt`, `le` and `lt`, given as a field's default or in `Annotated`."""
    holders = [getattr(field, "default", None)]
    for member in (hint, *typing.get_args(hint)):
        holders += getattr(member, "__metadata__", ())
    holders += [item for holder in holders for item in getattr(holder, "metadata", None) or ()]
    return {
        name: limit
        for holder in holders
        for name in _BOUNDS
        if isinstance(limit := getattr(holder, name, None), int | float)
    }


def default_of(field: dataclasses.Field[Any]) -> Any:
    value = getattr(field.default, "default", field.default)
    value = _spelling(value) if isinstance(value, enum.Enum) else value
    return value if isinstance(value, bool | int | float | str) else None


def values_for(
    hint: Any, default: Any, bounds: dict[str, float], compared: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Values that its type and bounds allow, and values at the edge."""
    values: list[Any] = []
    edges: list[Any] = []
    for kind in alternatives(hint):
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if kind is bool:
            values += [True, False]
        elif origin is typing.Literal:
            values += [plain(item) for item in arguments if item is not None]
        elif isinstance(kind, type) and issubclass(kind, enum.Enum):
            values += map(_spelling, kind)
        elif kind in (int, float):
            numbers = _numbers(kind, default, bounds, compared)
            values += [number for number in numbers if number > 0 and _within(number, bounds)]
            edges += [number for number in numbers if number <= 0 or not _within(number, bounds)][:4]
        elif kind is str:
            values += [item for item in compared if isinstance(item, str) and item]
        elif origin is tuple and ... not in arguments:
            members = [values_for(member, None, {}, ())[0] for member in arguments]
            if all(members):
                values += [
                    [choices[(row + column) % len(choices)] for column, choices in enumerate(members)]
                    for row in (1, 0, 2)
                ]
                edges += [[0] * len(members), [-1] * len(members)]
        elif origin in (list, set, tuple) and arguments:
            items, odd = values_for(arguments[0], None, {}, compared)
            if items:
                values += [items[:1], items[1:4]] if len(items) > 1 else [items]
                edges += [odd[:1]] if odd else []
                edges += [items[:1] * 2]
    return _distinct(values, default), _distinct(edges, default)


def _spelling(member: enum.Enum) -> Any:
    return member.value if isinstance(member, int | str) else member.name


def _numbers(kind: type, default: Any, bounds: dict[str, float], compared: Sequence[Any]) -> list[Any]:
    step = 1 if kind is int else 0.25
    same_kind: list[Any] = [item for item in compared if type(item) is kind]
    near = [*bounds.values(), *(item for item in same_kind if item > 2)]
    scaled = [default * 2, default / 2] if type(default) in (int, float) and 0 < default < 1 << 20 else []
    around = [limit + offset for limit in near for offset in (0, -step, step)]
    first, *usual = _SIZES if kind is int else _FRACTIONS
    return list(dict.fromkeys(map(kind, [first, 0, -1, *around, *scaled, *usual])))


def oddities_for(hint: Any) -> list[Any]:
    """Values of the right shape that mean nothing: made-up words, empty lists, huge numbers."""
    odd: list[Any] = []
    for kind in alternatives(hint):
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if kind in (int, float):
            odd.append(kind(_HUGE))
        elif kind in (str, Any, Path) or origin is typing.Literal or isinstance(kind, enum.EnumType):
            odd.append(MADE_UP)
        elif origin in (list, set, frozenset) and arguments:
            items = [*oddities_for(arguments[0])[:1], *values_for(arguments[0], None, {}, ())[0][:2]]
            edges = values_for(arguments[0], None, {}, ())[1]
            odd += [items[:1], items, items[::-1], [], *([edge] for edge in edges[:2])]
        elif dict in (kind, origin):
            inner = arguments[1] if arguments else Any
            items = [*values_for(inner, None, {}, ())[0][:1], *oddities_for(inner)]
            odd += [{MADE_UP: item} for item in items or [1]]
    return _distinct(odd, None)


def _within(number: float, bounds: dict[str, float]) -> bool:
    above = number >= bounds.get("ge", number) and number > bounds.get("gt", number - 1)
    return above and number <= bounds.get("le", number) and number < bounds.get("lt", number + 1)


def _distinct(values: list[Any], default: Any) -> list[Any]:
    return list({repr(value): value for value in values if repr(value) != repr(default)}.values())
