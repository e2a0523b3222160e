"""Adds up what one suite noted in several runs."""

from __future__ import annotations

from typing import TypeGuard

from vllm_harness.strategies.plain import Json, Table

_LABELS = ("lines", "status")  # sentences about one run


def merge_notes(first: Table, second: Table) -> Table:
    """Counts add up, and a guard has fired if it did in either. `status` is made anew; `lines` are not."""
    merged = {key: value for key, value in _merge_tables(first, second).items() if key not in _LABELS}
    if (guards := merged.get("guards")) and _are_rows(guards):
        fired = sum(bool(guard.get("fired")) for guard in guards)
        merged["status"] = f"{fired} of {len(guards)} guards fired ({fired / len(guards):.0%})"
    return merged


def with_lines(merged: Table, lines: list[str]) -> Table:
    return merged | {"lines": [f"in all: {merged['status']}", *lines] if "status" in merged else lines}


def _merge_tables(first: Table, second: Table, name: str = "") -> Table:
    both = {key: _merge(first[key], second[key], f"{name}.{key}") for key in first if key in second}
    return first | second | both


def _merge(first: Json, second: Json, name: str) -> Json:
    match first, second:
        case dict(), dict():
            return _merge_tables(first, second, name)
        case bool(), bool():
            return first or second
        case (int() | float(), int() | float()) if "smallest" in name:
            return min(first, second)
        case (int() | float(), int() | float()) if "nearest" in name or "largest" in name:
            return max(first, second)
        case int() | float(), int() | float():
            return first + second
        case list(), list() if _are_rows(rows := first + second):
            return _merge_rows(rows, name)
        case list(), list():
            return first + [item for item in second if item not in first]
        case str(), str():  # such as why a method was not exercised, which is void if it once was
            return first and second
    return second


def _are_rows(items: object) -> TypeGuard[list[Table]]:
    return isinstance(items, list) and all(isinstance(item, dict) for item in items)


def _merge_rows(rows: list[Table], name: str) -> list[Table]:
    """A row is named by its strings and its line number."""
    merged: dict[str, Table] = {}
    for row in rows:
        label = {key: value for key, value in sorted(row.items()) if isinstance(value, str) or key == "line"}
        merged[repr(label)] = _merge_tables(merged.get(repr(label), {}), row, name) | label
    return list(merged.values())
