"""Writes Python as vLLM's formatter would leave it, so that an exported test passes vLLM's lint."""

from __future__ import annotations

import json
import math
import textwrap
from dataclasses import dataclass

from vllm_harness.reports.text import clipped, printable

_WIDTH, _STEP = 88, "    "


@dataclass(frozen=True)
class Code:
    """An expression, with the arguments that it is called with, if it is called."""

    text: str
    arguments: tuple[object, ...] | None = None


@dataclass(frozen=True)
class Keyword:
    name: str
    value: object


def call(function: str, *arguments: object, **keywords: object) -> Code:
    return Code(function, (*arguments, *(Keyword(*item) for item in keywords.items())))


def statement(before: str, value: object, after: str = "", depth: int = 1) -> list[str]:
    """Return the lines of a statement that holds one value: one if it fits, or else one for each item."""
    indent = _STEP * depth
    if isinstance(value, Keyword):
        return statement(f"{before}{value.name}=", value.value, after, depth)
    if len(whole := f"{indent}{before}{_flat(value)}{after}") <= _WIDTH:
        return [whole]
    if isinstance(value, str) and len(value) > (room := max(10, (_WIDTH - len(indent)) // 2)):
        parts = [f"{indent}{_STEP}{_flat(value[at : at + room])}" for at in range(0, len(value), room)]
        fits = len(alone := f"{indent}{_STEP}{_flat(value)}") <= _WIDTH
        return [f"{indent}{before}(", *([alone] if fits else parts), f"{indent}){after}"]
    opening, items, closing = _parts(value)
    if not items:
        return [whole]
    inner = (line for lead, item in items for line in statement(lead, item, ",", depth + 1))
    return [f"{indent}{before}{opening}", *inner, f"{indent}{closing}{after}"]


def comment(text: str, depth: int = 1) -> list[str]:
    lead = f"{_STEP * depth}# "
    return textwrap.wrap(clipped(printable(text), 2000), _WIDTH, initial_indent=lead, subsequent_indent=lead)


def _parts(value: object) -> tuple[str, list[tuple[str, object]], str]:
    if isinstance(value, dict):
        return "{", [(f"{_flat(key)}: ", item) for key, item in value.items()], "}"
    if isinstance(value, list | tuple):
        return "[", [("", item) for item in value], "]"
    if isinstance(value, Code) and value.arguments is not None:
        return f"{value.text}(", [("", item) for item in value.arguments], ")"
    return "", [], ""


def _flat(value: object) -> str:
    opening, items, closing = _parts(value)
    if opening:
        return opening + ", ".join(lead + _flat(item) for lead, item in items) + closing
    if isinstance(value, Keyword):
        return f"{value.name}={_flat(value.value)}"
    if isinstance(value, str):
        is_plain = value.count('"') <= value.count("'") and value.isascii()
        return json.dumps(value) if is_plain else ascii(value)
    if isinstance(value, float):
        return repr(value).replace("e+", "e") if math.isfinite(value) else f'float("{value}")'
    return value.text if isinstance(value, Code) else repr(value)
