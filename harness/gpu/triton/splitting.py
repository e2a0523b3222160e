"""Splits a large kernel into small functions, so that its compile time grows only with its size.

LLVM's passes take more than linear time in the size of one function. A kernel's work is all in its loops
over blocks, so each of those becomes a function that is optimised by itself, and loops that are alike share
one. What is left only calls them, and is not optimised.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

from vllm_harness.gpu.triton.emitter import Emitter

MOST_OPTIMISED = 8_000  # lines in one function
_NAME = re.compile(r"%\w+|^\w+(?=:$)")  # a value or a label, or the line that starts a label's block
_TYPE = re.compile(r"<\d+ x \w+>|\b(?:i\d+|float|double|ptr)\b")


def functions_of(emit: Emitter, name: str, parameters: Sequence[str]) -> list[str]:
    """Return the lines that define the kernel `name`. Its parameters are all pointers."""
    head = f"define void @{name}({', '.join(f'ptr noalias {item}' for item in parameters)})"
    lines = [*emit.entry, *emit.body]
    if len(lines) <= MOST_OPTIMISED:
        return [f"{head} {{", *lines, "ret void", "}"]
    splitter = _Splitter(lines, parameters)
    body, done = [], 0
    for loop in emit.block_loops:
        body += [*emit.body[done : loop.start], splitter.call_for(emit.body[loop.start : loop.stop])]
        done = loop.stop
    parts = (f"define internal void @part{number}{text}" for text, number in splitter.parts.items())
    return [*parts, f"{head} noinline optnone {{", *emit.entry, *body, *emit.body[done:], "ret void", "}"]


class _Splitter:
    def __init__(self, lines: list[str], parameters: Sequence[str]) -> None:
        self.parts: dict[str, int] = {}  # the text of each function after its name, and its number
        self._made_by = dict(line.split(" = ", 1) for line in lines if " = " in line)
        self._made_by |= dict.fromkeys(parameters, "getelementptr")
        self._mentions = _mentions(lines)

    def call_for(self, lines: list[str]) -> str:
        """Make a function of a loop's lines, and return the call that takes their place."""
        mentions, own = _mentions(lines), {line.partition(" = ")[0] for line in lines}
        given = [name for name in mentions if name in self._made_by and name not in own]
        # A variable that only this loop uses, such as its counter, moves with it.
        private = [
            name
            for name in given
            if self._made_by[name].startswith("alloca") and self._mentions[name] == mentions[name] + 1
        ]
        passed = ", ".join(f"{_type_of(self._made_by[name])} {name}" for name in given if name not in private)
        attributes = "noinline optnone" if len(lines) > MOST_OPTIMISED else "noinline"
        variables = (f"{name} = {self._made_by[name]}" for name in private)
        text = _renumbered([f"({passed}) {attributes} {{", *variables, *lines, "ret void", "}"])
        return f"call void @part{self.parts.setdefault(text, len(self.parts))}({passed})"


def _mentions(lines: list[str]) -> collections.Counter[str]:
    return collections.Counter(re.findall(r"%\w+", "\n".join(lines)))


def _renumbered(lines: list[str]) -> str:
    """Name values and labels in the order of their first use, so that loops that are alike read the same."""
    numbers: dict[str, int] = {}

    def renamed(found: re.Match[str]) -> str:
        number = numbers.setdefault(found[0].lstrip("%"), len(numbers))
        return f"%n{number}" if found[0].startswith("%") else f"n{number}"

    return "\n".join(_NAME.sub(renamed, line) for line in lines)


def _type_of(instruction: str) -> str:
    """Return the type of an instruction's result."""
    operation, types = instruction.partition(" ")[0], _TYPE.findall(instruction)
    if operation in ("alloca", "getelementptr"):
        return "ptr"
    if operation in ("icmp", "fcmp"):
        return "i1"
    found: str = types[-1 if operation == "select" or " to " in instruction else 0]
    return found
