"""Reads the text of Triton's first IR, in which a kernel is already specialised, typed and inlined."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_TYPE = re.compile(
    r"(!tt\.tensordesc<)?(?:tensor<)?((?:\d+x)*)(!tt\.ptr<)?(?<![A-Za-wyz_%#])(bf16|f8E\w+|[su]?i\d+|f\d+)\b"
)
_LOCATION = re.compile(r" loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")
_ATTRIBUTES = re.compile(r"<?\{[^{}]*\}>?")
_STATEMENT = re.compile(r'(?:(%[^=]*?) = )?"?([\w.]+)"?(.*)')


class Untranslatable(Exception):
    """The kernel uses something that only a GPU can run. It says nothing about the kernel."""


class Type(NamedTuple):
    element: str  # "i32" or "bf16", with a star in front for a pointer
    shape: tuple[int, ...] = ()
    is_descriptor: bool = False


@dataclass
class Block:
    label: str = ""
    arguments: list[tuple[str, Type]] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)


@dataclass
class Operation:
    name: str
    results: list[str]
    text: str  # what follows the name, and then what follows its regions
    place: tuple[str, int]
    regions: list[list[Block]] = field(default_factory=list)

    @property
    def operands(self) -> list[str]:
        return VALUE.findall(re.sub(r'"(?:[^"\\]|\\.)*"', "", self.text))

    @property
    def types(self) -> list[Type]:
        return types_in(_ATTRIBUTES.sub("", self.text).rpartition(" : ")[2])

    @property
    def keyword(self) -> str:
        """The bare word before the operands, such as a comparison's predicate."""
        return re.split(r"\W+", self.text.strip())[0]

    def attribute(self, name: str) -> str:
        found = re.search(rf'\b{name} = (?:array<i32: ([^>]*)>|"([^"]*)"|([\w.-]+))', self.text)
        return next(filter(None, found.groups()), "") if found else ""

    def walk(self) -> list[Operation]:
        blocks = (block for region in self.regions for block in region)
        return [self, *(inner for block in blocks for item in block.operations for inner in item.walk())]


def types_in(text: str) -> list[Type]:
    return [
        Type("*" * bool(pointer) + element.lstrip("su"), tuple(map(int, sizes.split("x")[:-1])), bool(tiled))
        for tiled, sizes, pointer, element in _TYPE.findall(text)
    ]


def functions_in(text: str) -> dict[str, Operation]:
    """By name, the kernel first. The arguments of each are those of its first block."""
    aliases = dict(re.findall(r"(?m)^(#loc\d*) = loc\((.*)\)$", text))
    module = Operation("module", [], "", ("", 0), [[Block()]])
    open_operations = [module]
    for raw in text.splitlines():
        line = re.sub(r"\s+// (?:\d+ )?pred.*", "", _LOCATION.sub("", raw)).strip()
        owner = open_operations[-1]
        if not line or line.startswith(("#", "module")):
            continue
        if line.startswith("^"):
            block = Block(re.split(r"[(:]", line)[0], _arguments(line))
            region = owner.regions[-1]
            region[:] = [*region, block] if region[0].operations else [block]
        elif line in ("} else {", "} do {"):
            owner.regions.append([Block()])
        elif line.startswith("}"):
            owner.text += line[1:]
            del open_operations[max(1, len(open_operations) - 1) :]
        else:
            operation = _operation(line, _place(raw, aliases))
            owner.regions[-1][-1].operations.append(operation)
            if operation.regions:
                open_operations.append(operation)
    found = sorted(module.regions[0][0].operations, key=lambda item: item.keyword != "public")
    return {callee_of(function): function for function in found}


def callee_of(operation: Operation) -> str:
    return re.findall(r'@("[^"]*"|[\w.$]+)', operation.text)[0]  # type: ignore[no-any-return]


def _operation(line: str, place: tuple[str, int]) -> Operation:
    match = _STATEMENT.fullmatch(line)
    if match is None:
        raise Untranslatable(f"a statement of an unknown form: {line[:60]}")
    named, name, text = match.groups("")
    results = []
    for result in filter(None, named.split(", ")):
        stem, _, count = result.partition(":")
        results += [f"{stem}#{index}" for index in range(int(count))] if count else [stem]
    if not text.endswith("{"):
        return Operation(name, results, text, place)
    entry = Block(arguments=_arguments(text) if name == "tt.func" else [])
    return Operation(name, results, text[:-1], place, [[entry]])


def _arguments(text: str) -> list[tuple[str, Type]]:
    parts = re.split(r"(%[\w.$-]+): ", _ATTRIBUTES.sub("", text))
    return [(name, types_in(rest)[0]) for name, rest in zip(parts[1::2], parts[2::2], strict=True)]


def _place(line: str, aliases: dict[str, str]) -> tuple[str, int]:
    """The innermost file and line: a call site names its callee first."""
    text = line.rpartition(" loc(")[2]
    while not (found := re.search(r'"([^"]*)":(\d+)', text)):
        if (alias := re.search(r"#loc\d*", text)) is None:
            return "", 0
        text = aliases.get(alias[0], "")
    return found[1], int(found[2])
