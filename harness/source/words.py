"""The words of a change. They steer a search toward the options that the change reads."""

from __future__ import annotations

import ast
import builtins
import keyword
import re

from vllm_harness.inside.places import Outline
from vllm_harness.source.statements import changed_statements, head_of

_WORD = re.compile(r"[A-Za-z_]\w+(?:-\w+)*")
# These stand in nearly every guard, so they would point at all of them.
_EVERYWHERE = {*keyword.kwlist, *dir(builtins), "self", "cls", "config", "logger", "model", "vllm"}
_EVERYWHERE |= {f"{section}_config" for section in ("vllm", "model", "parallel", "hf", "draft_model")}


def changed_words(old: Outline, new: Outline) -> set[str]:
    """Return those of the changed statements, and of the conditions and definitions around them."""
    changed = [*changed_statements(old, new), *changed_statements(new, old)]
    parts = {part for statement in changed for part in (*statement.around, statement)}
    text = "\n".join(ast.unparse(head_of(part)) for part in parts)
    return {word.replace("-", "_") for word in _WORD.findall(text)} - _EVERYWHERE
