"""Turns a kernel's IR into a host function that runs a range of its programs, one after another."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_harness.gpu.triton.accesses import Accesses, Site, State
from vllm_harness.gpu.triton.blocks import Blocks
from vllm_harness.gpu.triton.emitter import Emitter, Index, Value, machine_type, scalar
from vllm_harness.gpu.triton.ir import (
    VALUE,
    Block,
    Operation,
    Type,
    Untranslatable,
    callee_of,
    functions_in,
)
from vllm_harness.gpu.triton.numbers import Numbers
from vllm_harness.gpu.triton.splitting import functions_of

_WITHOUT_EFFECT = re.compile(r"barrier|assume|tt\.print")
_ENDINGS = ("scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return")
_CHEAP = 6  # operations an element, up to which a value is computed again for each use


@dataclass(frozen=True)
class Translation:
    source: str
    parameters: list[Type]  # a descriptor stands as its base, sizes and strides
    sites: list[Site]
    scratch_bytes: int
    waits: bool  # a program may wait for another, as at a barrier across the grid


def translate(text: str, name: str) -> Translation:
    return _Translator(text).kernel(name)


def _may_order(operation: Operation) -> bool:
    return "atomic" in operation.name or bool(operation.attribute("isVolatile"))


def _loads_behind_a_choice(functions: dict[str, Operation]) -> set[int]:
    """Return the ids of the loads that only a `tl.where` uses. They often read lanes that it drops."""
    found = set()
    for function in functions.values():
        operations, users = function.walk(), collections.defaultdict(list)
        for operation in operations:
            for name in operation.operands:
                users[name].append(operation)
        for load in (operation for operation in operations if operation.name == "tt.load"):
            ends = users[load.results[0]]
            while len(ends) == 1 and re.match(r"arith\.(ext|trunc)|tt\.fp_to_fp", ends[0].name):
                ends = users[ends[0].results[0]]
            found |= {id(load)} if all(end.name == "arith.select" for end in ends) else set()
    return found


class _Translator:
    def __init__(self, text: str) -> None:
        self._functions = functions_in(text)
        self._uses = collections.Counter(VALUE.findall(text))
        self._emit = Emitter()
        self._numbers = Numbers(self._emit)
        self._accesses = Accesses(self._emit, self._numbers, _loads_behind_a_choice(self._functions))
        self._blocks = Blocks(self._emit, self._numbers, self._block)
        self._values: dict[str, Value] = {}
        self._parameters: list[Type] = []
        self._ids: dict[str, str] = {}
        self._waits = False

    def kernel(self, name: str) -> Translation:
        emit, accesses = self._emit, self._accesses
        function = next(iter(self._functions.values()))
        arguments = [self._parameter(kind) for _, kind in function.regions[0][0].arguments]
        with emit.loop(accesses.constant(State.FIRST), accesses.constant(State.END)) as program:
            accesses.begin_program(rest := program)
            for axis, word in zip("xyz", (State.GRID_X, State.GRID_Y, State.GRID_Z), strict=True):
                size = accesses.constant(word)
                self._ids[axis] = emit(f"trunc i64 {emit(f'urem i64 {rest}, {size}')} to i32")
                rest = emit(f"udiv i64 {rest}, {size}")
            self._inline(function, arguments)
        lines = [*emit.declarations.values(), *functions_of(emit, name, ("%arguments", "%state", "%scratch"))]
        return Translation(
            "\n".join(lines), self._parameters, accesses.sites, emit.scratch_bytes, self._waits
        )

    def _parameter(self, kind: Type) -> Value:
        if kind.is_descriptor:
            parts = [Type(f"*{kind.element}"), *[Type("i64")] * 2 * len(kind.shape)]
            return Value(kind.element, kind.shape, lambda _: "", parts=tuple(map(self._parameter, parts)))
        number = len(self._parameters)
        self._parameters.append(kind)
        operand = self._accesses.argument(number, kind=machine_type(kind.element))
        return scalar(kind.element, operand, number if kind.element[0] == "*" else None)

    def _inline(self, function: Operation, arguments: Sequence[Value]) -> list[Value]:
        """Its blocks branch to each other where it returns early."""
        emit, blocks = self._emit, function.regions[0]
        outer, self._values = self._values, {}
        labels = {block.label: emit.name("block") for block in blocks} | {"end": emit.name("end")}
        inputs = {
            block.label: [emit.new_buffer(kind.element, kind.shape) for _, kind in block.arguments]
            for block in blocks[1:]
        }
        for block in blocks:
            with emit.scope():
                *operations, last = block.operations
                given = arguments if block is blocks[0] else list(map(emit.copy, inputs[block.label]))
                self._block(Block(block.label, block.arguments, operations), given)
                if last.name == "tt.return":
                    returned = self._operands(last)
                    inputs.setdefault("end", [emit.new_buffer(item.element, item.shape) for item in returned])
                    self._assign(inputs["end"], returned)
                    emit.jump(labels["end"], then=emit.name("dead"))
                for number, (label, passed) in enumerate(re.findall(r"(\^\w+)(\([^:]*)?", last.text)):
                    is_first_of_two = last.name == "cf.cond_br" and number == 0
                    with emit.when(emit.read(self._operands(last)[0]) if is_first_of_two else "true"):
                        self._assign(inputs[label], [self._values[name] for name in VALUE.findall(passed)])
                        emit.jump(labels[label], then=emit.name("dead"))
            emit.do("unreachable")
            emit.start(labels[blocks[blocks.index(block) + 1].label if block is not blocks[-1] else "end"])
        self._values = outer
        return [emit.settled(item) for item in inputs.get("end", ())]

    def _operands(self, operation: Operation) -> list[Value]:
        return [self._values[name] for name in operation.operands]

    def _block(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        """What it yields."""
        self._values |= zip((name for name, _ in block.arguments), arguments, strict=False)
        for operation in block.operations:
            if operation.name in _ENDINGS:
                return self._operands(operation)
            results = self._run(operation) or []
            if _may_order(operation) and any(self._uses[name] > 1 for name in operation.results):
                self._accesses.synchronise()
            for name, value in zip(
                operation.results, results if isinstance(results, list) else [results], strict=True
            ):
                reused = self._uses[name] > 2 and value.cost > _CHEAP
                self._values[name] = self._emit.settled(value) if reused else value
        return []

    def _run(self, operation: Operation) -> Value | list[Value] | None:
        name = operation.name.rpartition(".")[2]
        if _WITHOUT_EFFECT.search(operation.name):
            return None
        if own := getattr(self, f"_do_{name}", None):
            return own(operation)  # type: ignore[no-any-return]
        if method := getattr(self._blocks, name, None) or getattr(self._accesses, name, None):
            return method(operation, *self._operands(operation))  # type: ignore[no-any-return]
        if operation.regions or len(operation.results) != 1:
            raise Untranslatable(operation.name)
        return self._elementwise(operation, self._operands(operation))

    def _elementwise(self, operation: Operation, operands: list[Value]) -> Value:
        element = {"arith.cmpi": "i1", "arith.cmpf": "i1"}.get(operation.name)
        element = element or operation.types[0 if operation.name == "tt.addptr" else -1].element
        origins = {item.origin for item in operands if item.element[0] == "*"}

        def compute(index: Index) -> str:
            pairs = [(item.element, self._emit.read(item, index)) for item in operands]
            return self._numbers.apply(operation, pairs, element)

        shape = max((item.shape for item in operands), key=len, default=operation.types[-1].shape)
        origin = origins.pop() if len(origins) == 1 and element[0] == "*" else None
        value = Value(element, shape, compute, origin, 1 + sum(item.cost for item in operands))
        return value if shape else self._emit.settled(value)

    def _do_constant(self, operation: Operation) -> Value:
        literal = operation.text.partition(" : ")[0].strip().removeprefix("dense<").removesuffix(">")
        kind = operation.types[-1] if " : " in operation.text else Type("i1")
        if literal.startswith(("[", '"')):
            raise Untranslatable("a constant block of several values")
        operand = self._numbers.constant(kind.element, literal)
        return Value(kind.element, kind.shape, lambda _: operand)

    def _do_poison(self, operation: Operation) -> Value:
        return Value(operation.types[-1].element, operation.types[-1].shape, lambda _: "zeroinitializer")

    def _do_get_program_id(self, operation: Operation) -> Value:
        return scalar("i32", self._ids[operation.keyword])

    def _do_get_num_programs(self, operation: Operation) -> Value:
        size = self._accesses.constant(State.GRID_X + "xyz".index(operation.keyword))
        return scalar("i32", self._emit(f"trunc i64 {size} to i32"))

    def _do_call(self, operation: Operation) -> list[Value]:
        return self._inline(self._functions[callee_of(operation)], self._operands(operation))

    def _do_assert(self, operation: Operation) -> None:
        emit, condition = self._emit, self._operands(operation)[0]
        with (
            emit.each(condition.shape) as index,
            emit.when(emit(f"xor i1 {emit.read(condition, index)}, true")),
        ):
            emit.do(f"store i64 {operation.place[1]}, ptr {self._accesses.state(State.FAILED_ASSERT)}")

    def _carried(self, values: Sequence[Value]) -> list[Value]:
        if any(value.parts for value in values):
            raise Untranslatable("a descriptor that a loop carries")
        return list(map(self._emit.copy, values))

    def _inside(self, buffers: Sequence[Value]) -> list[Value]:
        return list(map(self._emit.settled, buffers))

    def _assign(self, buffers: Sequence[Value], values: Sequence[Value]) -> None:
        """All at once, since a new value may be made from any of the old ones."""
        changed = [pair for pair in zip(buffers, values, strict=True) if pair[0] is not pair[1]]
        own = {buffer.buffer for buffer in buffers}
        staged = [
            value if value.buffer and value.buffer not in own else self._emit.copy(value)
            for _, value in changed
        ]
        for (buffer, _), value in zip(changed, staged, strict=True):
            if buffer.origin is not None and value.origin != buffer.origin:
                raise Untranslatable("a pointer that moves from one argument to another in a loop")
            self._emit.fill(buffer, value)

    def _do_for(self, operation: Operation) -> list[Value]:
        emit = self._emit
        counter, first, limit, step, *pairs = operation.operands
        bounds = [self._values[name] for name in (first, limit, step)]
        buffers = self._carried([self._values[name] for name in pairs[1::2]])
        start, end, stride = map(emit.read, bounds)
        kind = bounds[0].kind
        with emit.loop(start, end, self._stride(kind, start, end, stride), kind=kind) as position:
            self._values |= zip(pairs[::2], self._inside(buffers), strict=True)
            self._values[counter] = scalar(bounds[0].element, position)
            self._assign(buffers, self._block(operation.regions[0][0]))
        return self._inside(buffers)

    def _stride(self, kind: str, start: str, end: str, step: str) -> str:
        """A run that stores nothing wants only extreme addresses, so it takes the first and last turns."""
        emit, compute = self._emit, self._numbers.integer_function
        span = compute("subi", kind, compute("subi", kind, end, start), "1")
        leap = compute("maxsi", kind, step, compute("subi", kind, span, compute("remsi", kind, span, step)))
        return emit(f"select i1 {self._accesses.stores()}, {kind} {step}, {kind} {leap}")

    def _do_if(self, operation: Operation) -> list[Value]:
        emit, condition = self._emit, self._emit.read(self._operands(operation)[0])
        results: list[Value] = []
        origins = []
        for region, test in zip(
            operation.regions, (condition, emit(f"xor i1 {condition}, true")), strict=False
        ):
            with emit.when(test):
                given = self._block(region[0])
                results = results or [emit.new_buffer(item.element, item.shape) for item in given]
                for buffer, value in zip(results, given, strict=True):
                    emit.fill(buffer, value)
                origins.append([item.origin for item in given])
        for buffer, sides in zip(results, zip(*origins, strict=True), strict=True):
            buffer.origin = sides[0] if len(set(sides)) == 1 else None
        return self._inside(results)

    def _do_while(self, operation: Operation) -> list[Value]:
        """Count the turns, so that a loop that would never end is stopped."""
        emit, pairs, patience = self._emit, operation.operands, self._accesses.state(State.PATIENCE)
        buffers = self._carried([self._values[name] for name in pairs[1::2]])
        emit.jump(head := emit.name("while"))
        self._values |= zip(pairs[::2], self._inside(buffers), strict=True)
        condition, *passed = self._block(operation.regions[0][0])
        results = self._inside(self._carried(passed))
        with emit.when(emit.read(condition)):
            left = emit(f"sub i64 {emit(f'load i64, ptr {patience}')}, 1")
            emit.do(f"store i64 {left}, ptr {patience}")
            with emit.when(emit(f"icmp slt i64 {left}, 0")):
                emit.do("ret void")
                emit.start(emit.name("dead"))
            if any(map(_may_order, operation.walk())):
                self._let_others_run()
            self._assign(buffers, self._block(operation.regions[1][0], results))
            emit.jump(head, then=emit.name("dead"))
        return results

    def _let_others_run(self) -> None:
        """Switch back to the launch, since this program may be polling for another's write."""
        emit, self._waits = self._emit, True
        own, launch = (
            ("ptr", emit(f"inttoptr i64 {self._accesses.constant(word)} to ptr"))
            for word in (State.OWN_CONTEXT, State.LAUNCH_CONTEXT)
        )
        emit.do(f"store volatile i64 1, ptr {self._accesses.state(State.WAITS)}")
        emit.call("swapcontext", "i32", own, launch)

    def _do_make_tensor_descriptor(self, operation: Operation) -> Value:
        kind = operation.types[-1]
        return Value(kind.element, kind.shape, lambda _: "", parts=tuple(self._operands(operation)))

    def _tile(self, descriptor: Value, offsets: Sequence[Value]) -> tuple[Value, Value]:
        """The pointers of a descriptor's block, and which of them lie inside its tensor."""
        emit, (base, *rest), rank = self._emit, descriptor.parts, len(descriptor.shape)

        def wide(value: Value) -> str:
            return (
                emit.read(value)
                if value.kind == "i64"
                else emit(f"sext {value.kind} {emit.read(value)} to i64")
            )

        def positions(index: Index) -> list[str]:
            return [
                emit(f"add i64 {wide(offset)}, {part}") for offset, part in zip(offsets, index, strict=True)
            ]

        def pointer(index: Index) -> str:
            address = emit.read(base)
            for position, stride in zip(positions(index), rest[rank:], strict=True):
                steps = ("i64", emit(f"mul i64 {position}, {wide(stride)}"))
                address = self._numbers.advanced((base.element, address), steps)
            return address

        def inside(index: Index) -> str:
            answer = "true"
            for position, size in zip(positions(index), rest[:rank], strict=True):
                answer = emit(f"and i1 {answer}, {emit(f'icmp ult i64 {position}, {wide(size)}')}")
            return answer

        return Value(base.element, descriptor.shape, pointer, base.origin), Value(
            "i1", descriptor.shape, inside
        )

    def _do_descriptor_load(self, operation: Operation) -> Value:
        descriptor, *offsets = self._operands(operation)
        return self._blocks.reshape(
            operation, self._accesses.load(operation, *self._tile(descriptor, offsets))
        )

    def _do_descriptor_store(self, operation: Operation) -> None:
        descriptor, *offsets, value = self._operands(operation)
        if value.shape != descriptor.shape:
            raise Untranslatable("a store through a descriptor of another rank")
        pointer, mask = self._tile(descriptor, offsets)
        self._accesses.store(operation, pointer, value, mask)
