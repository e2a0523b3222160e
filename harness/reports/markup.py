"""Markdown in which text from vLLM or a user stays text: it only ever stands in code."""

from __future__ import annotations

import re

from vllm_harness.reports.text import clipped, printable


def code(text: str, width: int = 400) -> str:
    """A span, on one line. Not for tables, where a bar would end the cell."""
    line = clipped(printable(text), width)
    ticks = _longer_than_any(line, 1)
    padding = " " if "`" in line or not line else ""
    return f"{ticks}{padding}{line}{padding}{ticks}"


def fenced(text: str, language: str = "text") -> str:
    fence = _longer_than_any(text, 3)
    return f"{fence}{language}\n{printable(text).rstrip()}\n{fence}"


def folded(title: str, body: str) -> str:
    """`title` must be our own words."""
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _longer_than_any(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
