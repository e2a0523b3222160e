"""Errors that come from calling, from a source tree, a compiled operator that was borrowed from its base."""

from __future__ import annotations

import re
import sys

# The schemas in the tree's own C++, by operator. None unless compiled parts are borrowed.
DECLARED: dict[str, list[str]] | None = None

_REFUSES_ARGUMENTS = re.compile(r"(?s)Declaration: (_\w+)::(\w+)")
_IS_ABSENT = re.compile(
    r"'_OpNamespace' '(_\w+)' object has no attribute '(\w+)'|operator (_\w+)::(\w+) does not exist"
)
_IN_THE_TREE = re.compile(r"_(moe_)?C(_\w+)?")  # the other libraries are built from other projects


def misfit(error: BaseException) -> str:
    """Return advice if the borrowed binary may be at fault, and nothing if the tree's own would fail too."""
    if DECLARED is None:
        return ""
    if found := _REFUSES_ARGUMENTS.search(str(error)):
        library, name = found.groups()
        if _is_as_declared(library, name, DECLARED.get(name, [])):
            return ""
        problem = f"takes other arguments for {library}::{name}"
    elif found := _IS_ABSENT.search(str(error)):
        library, name = filter(None, found.groups())
        if DECLARED and name not in DECLARED and _IN_THE_TREE.fullmatch(library):
            return ""
        problem = f"has no {library}::{name}"
    else:
        return ""
    return f"the binary that is borrowed from the base {problem}; build the tree, or give a nearer --base"


def _is_as_declared(library: str, name: str, schemas: list[str]) -> bool:
    torch = sys.modules["torch"]
    loaded = getattr(getattr(torch.ops, library), name).default._schema
    return any(str(torch._C.parse_schema(f"{library}::{text}")) == str(loaded) for text in schemas)
