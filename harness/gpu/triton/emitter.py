"""Writes LLVM's IR as text. A block of values is a function of its index, so chains of operations fuse."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

Index = tuple[str, ...]
_STORED_AS = {"f32": "float", "f64": "double", "f16": "i16", "bf16": "i16"}
_MOST_NESTED = 3  # axes that get a loop each. `tl.sort` reshapes its block to a dozen axes of size 2


def machine_type(element: str) -> str:
    """Pointers and narrow floats are kept as their bits."""
    if element.startswith(("*", "f8")):
        return "i64" if element[0] == "*" else "i8"
    return _STORED_AS.get(element, element)


def width_of(element: str) -> int:
    kind = machine_type(element)
    return {"float": 4, "double": 8}.get(kind) or max(1, int(kind[1:]) // 8)


@dataclass(eq=False)
class Value:
    element: str
    shape: tuple[int, ...]
    compute: Callable[[Index], str]
    origin: int | None = None  # for a pointer, the kernel's argument that it surely points into
    cost: int = 0  # operations for each element
    buffer: str = ""
    parts: tuple[Value, ...] = ()  # of a descriptor: its base, sizes and strides

    @property
    def kind(self) -> str:
        return machine_type(self.element)


def scalar(element: str, operand: str, origin: int | None = None) -> Value:
    return Value(element, (), lambda _: operand, origin)


class Emitter:
    def __init__(self) -> None:
        self.entry: list[str] = []
        self.body: list[str] = []
        self.declarations: dict[str, str] = {}
        self.scratch_bytes = 0
        self._numbers = itertools.count()
        self.block_loops: list[range] = []  # the lines of `body` that each outermost loop over a block takes
        self._known: dict[tuple[Value, Index], str] = {}
        self._positions: dict[tuple[tuple[int, ...], Index], str] = {}
        self._depth = 0

    def name(self, stem: str = "v") -> str:
        return f"%{stem}{next(self._numbers)}"

    def __call__(self, instruction: str) -> str:
        self.body.append(f"{(name := self.name())} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        self.body.append(instruction)

    def at_entry(self, instruction: str) -> str:
        self.entry.append(f"{(name := self.name())} = {instruction}")
        return name

    def call(self, function: str, result: str, *arguments: tuple[str, str]) -> str:
        kinds = ", ".join(kind for kind, _ in arguments)
        self.declarations.setdefault(function, f"declare {result} @{function}({kinds})")
        return self(f"call {result} @{function}({', '.join(map(' '.join, arguments))})")

    def start(self, label: str) -> None:
        self.do(f"{label[1:]}:")

    def jump(self, label: str, *, then: str = "") -> None:
        self.do(f"br label {label}")
        self.start(then or label)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed inside a branch or a loop is not at hand after it."""
        outer, self._known = self._known, dict(self._known)
        yield
        self._known = outer

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        taken, after = self.name("then"), self.name("after")
        self.do(f"br i1 {condition}, label {taken}, label {after}")
        self.start(taken)
        with self.scope():
            yield
        self.jump(after)

    @contextlib.contextmanager
    def loop(
        self, first: str | int, limit: str | int, step: str | int = 1, kind: str = "i64"
    ) -> Iterator[str]:
        counter = self.at_entry(f"alloca {kind}")
        head = self.name("head")
        self.do(f"store {kind} {first}, ptr {counter}")
        self.jump(head)
        position = self(f"load {kind}, ptr {counter}")
        with self.when(self(f"icmp slt {kind} {position}, {limit}")):
            yield position
            self.do(f"store {kind} {self(f'add {kind} {position}, {step}')}, ptr {counter}")
            self.jump(head, then=self.name("dead"))

    @contextlib.contextmanager
    def each(self, shape: Sequence[int]) -> Iterator[Index]:
        """Loop over the elements of a block, and yield the index of each."""
        first, self._depth = len(self.body), self._depth + 1
        with contextlib.ExitStack() as loops:
            loops.enter_context(self.scope())
            if len(shape) > _MOST_NESTED:
                yield self._index_at(loops.enter_context(self.loop(0, math.prod(shape))), tuple(shape))
            else:
                yield tuple("0" if size == 1 else loops.enter_context(self.loop(0, size)) for size in shape)
        self._depth -= 1
        if not self._depth and math.prod(shape) > 1:
            self.block_loops.append(range(first, len(self.body)))

    def _index_at(self, position: str, shape: tuple[int, ...]) -> Index:
        rows = (self(f"udiv i64 {position}, {math.prod(shape[axis + 1 :])}") for axis in range(len(shape)))
        index = tuple(self(f"urem i64 {row}, {size}") for row, size in zip(rows, shape, strict=True))
        self._positions[shape, index] = position
        return index

    def read(self, value: Value, index: Index = ()) -> str:
        index = index if value.shape else ()
        if value.buffer:  # never remembered, since a loop may write it again
            return value.compute(index)
        if (value, index) not in self._known:
            self._known[value, index] = value.compute(index)
        return self._known[value, index]

    def flat(self, shape: Sequence[int], index: Index) -> str:
        if known := self._positions.get((tuple(shape), index)):
            return known
        position = "0"
        for size, part in zip(shape, index, strict=True):
            if size > 1 and position != "0":
                position = self(f"add i64 {self(f'mul i64 {position}, {size}')}, {part}")
            elif size > 1:
                position = part
        return position

    def address(self, buffer: Value, index: Index) -> str:
        return self(f"getelementptr {buffer.kind}, ptr {buffer.buffer}, i64 {self.flat(buffer.shape, index)}")

    def new_buffer(self, element: str, shape: tuple[int, ...], origin: int | None = None) -> Value:
        kind = machine_type(element)
        if shape:
            start = self.at_entry(f"getelementptr i8, ptr %scratch, i64 {self.scratch_bytes}")
            self.scratch_bytes += -(-math.prod(shape) * width_of(element) // 64) * 64
        else:
            start = self.at_entry(f"alloca {kind}")
        buffer = Value(element, shape, lambda index: self(f"load {kind}, ptr {self.address(buffer, index)}"))
        buffer.origin, buffer.buffer = origin, start
        return buffer

    def write(self, buffer: Value, index: Index, operand: str) -> None:
        self.do(f"store {buffer.kind} {operand}, ptr {self.address(buffer, index)}")

    def fill(self, buffer: Value, value: Value) -> Value:
        with self.each(buffer.shape) as index:
            self.write(buffer, index, self.read(value, index))
        return buffer

    def copy(self, value: Value) -> Value:
        return self.fill(self.new_buffer(value.element, value.shape, value.origin), value)

    def settled(self, value: Value) -> Value:
        """Computed once, here."""
        if not value.shape:
            return scalar(value.element, self.read(value), value.origin)
        return value if value.buffer else self.copy(value)
