"""Operations on whole blocks: views, products, reductions and scans. Each method is named for one."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

from vllm_harness.gpu.triton.emitter import Emitter, Index, Value, machine_type, scalar
from vllm_harness.gpu.triton.ir import Block, Operation
from vllm_harness.gpu.triton.numbers import Numbers, is_float

Combine = Callable[[Block, Sequence[Value]], list[Value]]
_LANES = 32  # of a row of a product that are summed at once


def _with(index: Index, axis: int, *parts: str) -> Index:
    return (*index[:axis], *parts, *index[axis + 1 :])


class Blocks:
    def __init__(self, emit: Emitter, numbers: Numbers, combine: Combine) -> None:
        self._emit, self._numbers, self._combine = emit, numbers, combine

    def _view(self, operation: Operation, source: Value, move: Callable[[Index], Index]) -> Value:
        shape = operation.types[-1].shape
        return Value(
            source.element,
            shape,
            lambda index: self._emit.read(source, move(index)),
            source.origin,
            source.cost,
        )

    def make_range(self, operation: Operation) -> Value:
        emit, start = self._emit, operation.attribute("start")
        return Value(
            "i32",
            operation.types[-1].shape,
            lambda index: emit(f"add i32 {emit(f'trunc i64 {index[0]} to i32')}, {start}"),
        )

    def splat(self, operation: Operation, source: Value) -> Value:
        return self._view(operation, source, lambda _: ())

    def unsplat(self, _: Operation, source: Value) -> Value:
        return scalar(source.element, self._emit.read(source, ("0",) * len(source.shape)), source.origin)

    def expand_dims(self, operation: Operation, source: Value) -> Value:
        axis = int(operation.attribute("axis"))
        return self._view(operation, source, lambda index: _with(index, axis))

    def broadcast(self, operation: Operation, source: Value) -> Value:
        source = self._emit.settled(source) if source.cost > 1 else source
        return self._view(
            operation,
            source,
            lambda index: tuple(
                "0" if size == 1 else part for size, part in zip(source.shape, index, strict=True)
            ),
        )

    def trans(self, operation: Operation, source: Value) -> Value:
        order = [int(axis) for axis in operation.attribute("order").split(",")]
        return self._view(
            operation, source, lambda index: tuple(index[order.index(axis)] for axis in range(len(order)))
        )

    def reshape(self, operation: Operation, source: Value) -> Value:
        emit, stored = self._emit, self._emit.settled(source)
        result = dataclasses.replace(stored, shape=operation.types[-1].shape)
        result.compute = lambda index: emit(f"load {result.kind}, ptr {emit.address(result, index)}")
        return result

    def join(self, operation: Operation, first: Value, second: Value) -> Value:
        result = self._emit.new_buffer(first.element, (*first.shape, 2))
        with self._emit.each(first.shape) as index:
            for side, value in enumerate((first, second)):
                self._emit.write(result, (*index, str(side)), self._emit.read(value, index))
        return result

    def split(self, operation: Operation, source: Value) -> list[Value]:
        return [self._view(operation, source, lambda index, side=side: (*index, side)) for side in "01"]  # type: ignore[misc]

    def cat(self, operation: Operation, first: Value, second: Value) -> Value:
        return self.reshape(operation, self.join(operation, first, second))  # it promises no order

    def gather(self, operation: Operation, source: Value, indices: Value) -> Value:
        emit, axis = self._emit, int(operation.attribute("axis"))
        stored = emit.settled(source)

        def move(index: Index) -> Index:
            position = self._numbers.integer_function(
                "remui", indices.kind, emit.read(indices, index), str(source.shape[axis])
            )
            return _with(
                index,
                axis,
                position if indices.kind == "i64" else emit(f"zext {indices.kind} {position} to i64"),
            )

        return self._view(operation, stored, move)

    def histogram(self, operation: Operation, source: Value, mask: Value | None = None) -> Value:
        emit, shape = self._emit, operation.types[-1].shape
        counts = emit.fill(emit.new_buffer("i32", shape), scalar("i32", "0"))
        with emit.each(source.shape) as index, emit.when(emit.read(mask, index) if mask else "true"):
            bucket = (emit(f"zext {source.kind} {emit.read(source, index)} to i64"),)
            with emit.when(emit(f"icmp ult i64 {bucket[0]}, {shape[0]}")):
                emit.write(counts, bucket, emit(f"add i32 {emit.read(counts, bucket)}, 1"))
        return counts

    def dot(self, operation: Operation, left: Value, right: Value, start: Value) -> Value:
        emit = self._emit
        if left.element == "f32" and operation.attribute("inputPrecision") == "tf32":
            left, right = self._as_tf32(left), self._as_tf32(right)
        element = "f64" if start.element == "f64" else "f32" if is_float(start.element) else "i32"
        rows, columns, total = (emit.copy(self._as(element, item)) for item in (left, right, start))
        kind, lanes = machine_type(element), min(_LANES, start.shape[-1])
        vector, prefix = f"<{lanes} x {kind}>", "f" if is_float(element) else ""
        sums = emit.at_entry(f"alloca {vector}")
        with emit.each(start.shape[:-1]) as row, emit.loop(0, start.shape[-1], lanes) as column:
            place = emit.address(total, (*row, column))
            emit.do(f"store {vector} {emit(f'load {vector}, ptr {place}, align 4')}, ptr {sums}")
            with emit.loop(0, left.shape[-1]) as inner:
                factor = emit(
                    f"insertelement {vector} poison, {kind} {emit.read(rows, (*row, inner))}, i32 0"
                )
                factors = emit(
                    f"shufflevector {vector} {factor}, {vector} poison, <{lanes} x i32> zeroinitializer"
                )
                line = emit(
                    f"load {vector}, ptr {emit.address(columns, (*row[:-1], inner, column))}, align 4"
                )
                product = emit(f"{prefix}mul {vector} {factors}, {line}")
                added = emit(f"{prefix}add {vector} {emit(f'load {vector}, ptr {sums}')}, {product}")
                emit.do(f"store {vector} {added}, ptr {sums}")
            emit.do(f"store {vector} {emit(f'load {vector}, ptr {sums}')}, ptr {place}, align 4")
        return self._as(start.element, total)

    def _as_tf32(self, value: Value) -> Value:
        """Tensor cores read only the first 10 bits of a float32's fraction."""
        emit = self._emit

        def cut(index: Index) -> str:
            bits = emit(f"bitcast float {emit.read(value, index)} to i32")
            return emit(f"bitcast i32 {emit(f'and i32 {bits}, {-1 << 13}')} to float")

        return Value("f32", value.shape, cut, cost=1)

    def _as(self, element: str, value: Value) -> Value:
        def converted(index: Index) -> str:
            number = self._emit.read(value, index)
            if is_float(element):
                return self._numbers.convert((value.element, number), element)
            return self._emit(f"sext {value.kind} {number} to {element}")

        return value if value.element == element else Value(element, value.shape, converted, cost=1)

    def reduce(self, operation: Operation, *sources: Value) -> list[Value]:
        """By halves, since a long sum in order would lose more digits than a GPU's tree does."""
        emit, axis, shape = self._emit, int(operation.attribute("axis")), sources[0].shape
        partial, rest = [emit.copy(source) for source in sources], (*shape[:axis], *shape[axis + 1 :])
        with emit.each(rest) as outer, emit.loop(1, int(math.log2(shape[axis])) + 1) as level:
            half = emit(f"lshr i64 {shape[axis]}, {level}")
            with emit.loop(0, half) as position:
                near, far = (
                    (*outer[:axis], at, *outer[axis:])
                    for at in (position, emit(f"add i64 {position}, {half}"))
                )
                self._fold(operation, partial, near, far, into=near)
        results = [
            Value(
                item.element,
                rest,
                lambda index, item=item: emit.read(item, (*index[:axis], "0", *index[axis:])),  # type: ignore[misc]
            )
            for item in partial
        ]
        return results if rest else list(map(emit.settled, results))

    def scan(self, operation: Operation, *sources: Value) -> list[Value]:
        emit, axis, shape = self._emit, int(operation.attribute("axis")), sources[0].shape
        partial, backward = (
            [emit.copy(source) for source in sources],
            operation.attribute("reverse") == "true",
        )
        with emit.each((*shape[:axis], 1, *shape[axis + 1 :])) as outer, emit.loop(1, shape[axis]) as step:
            position = emit(f"sub i64 {shape[axis] - 1}, {step}") if backward else step
            before, here = (
                _with(outer, axis, at)
                for at in (emit(f"add i64 {position}, {1 if backward else -1}"), position)
            )
            self._fold(operation, partial, before, here, into=here)
        return partial

    def _fold(
        self, operation: Operation, buffers: list[Value], first: Index, second: Index, *, into: Index
    ) -> None:
        emit = self._emit
        pair = [
            scalar(buffer.element, emit.read(buffer, index))
            for index in (first, second)
            for buffer in buffers
        ]
        for buffer, result in zip(buffers, self._combine(operation.regions[0][0], pair), strict=True):
            emit.write(buffer, into, emit.read(result))
