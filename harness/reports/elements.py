"""HTML in which every string is text unless it was made here."""

from __future__ import annotations

import html
from collections.abc import Iterable

from vllm_harness.reports.text import printable


class Html(str):
    """Markup that is safe as it stands."""


def tag(name: str, /, *children: str | Iterable[str], **attributes: str) -> Html:
    """`name` and the attributes' names must be our own. Write `class` as `class_`."""
    pairs = "".join(f' {key.rstrip("_")}="{_escaped(value)}"' for key, value in attributes.items())
    flat = (item for child in children for item in ([child] if isinstance(child, str) else child))
    return Html(f"<{name}{pairs}>{''.join(map(_escaped, flat))}</{name}>")


def folded(title: str, *children: str | Iterable[str]) -> Html:
    return tag("details", tag("summary", title), *children)


def table(head: Iterable[str], rows: Iterable[Iterable[Html]], **attributes: str) -> Html:
    """A row is given as its cells."""
    heading = tag("thead", tag("tr", (tag("th", name, scope="col") for name in head)))
    return tag(
        "div",
        tag("table", heading, tag("tbody", (tag("tr", row) for row in rows)), **attributes),
        class_="wide",
    )


def _escaped(text: str) -> str:
    return text if isinstance(text, Html) else html.escape(printable(text))
