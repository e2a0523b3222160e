"""Loads, stores and atomics, each checked against the storage of the argument that its pointer came from.

Two programs *race* if one changes a value that the other reads or writes, and nothing orders them. A program
may be ordered after the others once it has used the result of an atomic or of a volatile load, so only its
accesses up to then are checked. A *stamp* is a number that one program of one launch has to itself.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator
from dataclasses import dataclass

from vllm_harness.gpu.triton.emitter import Emitter, Index, Value, machine_type, width_of
from vllm_harness.gpu.triton.ir import Operation, Untranslatable
from vllm_harness.gpu.triton.numbers import Numbers, is_float

WORDS_AN_ARGUMENT = 4  # its value, the start and size of its storage, and whether the launch stores into that
WORDS_A_SITE = 2  # the last address outside the storage, and the last at which two programs raced
# Bytes of shadow for each byte: a note of the last program to write there, and one of the first to read.
SHADOW_SCALE = 8
_ATOMICS = {"add": "addi", "and": "andi", "or": "ori", "xor": "xori", "max": "maxsi", "min": "minsi"}
_ATOMICS |= {"umax": "maxui", "umin": "minui", "fadd": "addf"}


class State(enum.IntEnum):
    """The words that a launch shares with its programs. Those of the sites follow."""

    GRID_X, GRID_Y, GRID_Z, FIRST, END, MEMORY, MEMORY_SIZE = range(7)
    SHADOW, STAMP, PATIENCE, STORES, FAILED_ASSERT = range(7, 12)
    WAITS, OWN_CONTEXT, LAUNCH_CONTEXT, SITES = range(12, 16)


@dataclass(frozen=True)
class Site:
    access: str
    file: str
    line: int
    origin: int | None
    element: str


class Accesses:
    def __init__(self, emit: Emitter, numbers: Numbers, unwatched: set[int]) -> None:
        """`unwatched` has the ids of the loads that are not checked for races."""
        self._emit, self._numbers, self._unwatched = emit, numbers, unwatched
        self.sites: list[Site] = []
        self._stamp = ""
        self._may_be_ordered = emit.at_entry("alloca i1")

    def begin_program(self, number: str) -> None:
        self._stamp = self._emit(f"add i64 {self.constant(State.STAMP)}, {number}")
        self._emit.do(f"store i1 false, ptr {self._may_be_ordered}")

    def synchronise(self) -> None:
        self._emit.do(f"store i1 true, ptr {self._may_be_ordered}")

    def state(self, word: int) -> str:
        return self._emit.at_entry(f"getelementptr i64, ptr %state, i64 {int(word)}")

    def constant(self, word: int) -> str:
        return self._emit.at_entry(f"load i64, ptr {self.state(word)}")

    def stores(self) -> str:
        return self._emit.at_entry(f"icmp ne i64 {self.constant(State.STORES)}, 0")

    def argument(self, number: int, word: int = 0, kind: str = "i64") -> str:
        place = self._emit.at_entry(
            f"getelementptr i64, ptr %arguments, i64 {WORDS_AN_ARGUMENT * number + word}"
        )
        return self._emit.at_entry(f"load {kind}, ptr {place}")

    def load(
        self, operation: Operation, pointer: Value, mask: Value | None = None, other: Value | None = None
    ) -> Value:
        """A masked lane with no `other` gives zero, as NVIDIA's backend has it."""
        emit = self._emit
        result = emit.new_buffer(pointer.element[1:], pointer.shape)
        with emit.each(pointer.shape) as index:
            emit.write(result, index, emit.read(other, index) if other else "zeroinitializer")
            with self._lane("load", operation, pointer, mask, index) as (address, place):
                if pointer.origin is not None and not (
                    operation.attribute("isVolatile")
                    or "atomic" in operation.name
                    or id(operation) in self._unwatched
                ):
                    self._watch_load(address, pointer.origin)
                emit.write(result, index, emit(f"load {result.kind}, ptr {place}, align 1"))
        return emit.settled(result)

    def store(self, operation: Operation, pointer: Value, value: Value, mask: Value | None = None) -> None:
        emit = self._emit
        with (
            emit.each(pointer.shape) as index,
            self._lane("store", operation, pointer, mask, index) as (address, place),
        ):
            new = emit.read(value, index)
            self._watch_store(address, place, value.element, new)
            emit.do(f"store {value.kind} {new}, ptr {place}, align 1")

    def atomic_rmw(
        self, operation: Operation, pointer: Value, value: Value, mask: Value | None = None
    ) -> Value:
        emit, numbers, element = self._emit, self._numbers, value.element
        before = emit.new_buffer(element, pointer.shape)
        with emit.each(pointer.shape) as index:
            emit.write(before, index, "zeroinitializer")
            with self._lane("atomic", operation, pointer, mask, index) as (_, place):
                old, new = emit(f"load {value.kind}, ptr {place}, align 1"), emit.read(value, index)
                if operation.keyword == "fadd" and is_float(element):
                    pair = [numbers.widened((element, item)) for item in (old, new)]
                    new = numbers.narrowed(numbers.float_function("addf", pair), element)
                elif operation.keyword in _ATOMICS and not is_float(element):
                    new = numbers.integer_function(_ATOMICS[operation.keyword], value.kind, old, new)
                elif operation.keyword != "exch":
                    raise Untranslatable(f"atomic {operation.keyword}")
                emit.do(f"store {value.kind} {new}, ptr {place}, align 1")
                emit.write(before, index, old)
        return emit.settled(before)

    def atomic_cas(self, operation: Operation, pointer: Value, expected: Value, value: Value) -> Value:
        emit, before = self._emit, self.load(operation, pointer)
        with (
            emit.each(pointer.shape) as index,
            self._lane("atomic", operation, pointer, None, index) as (_, place),
        ):
            old, wanted = (self._bits(value.element, emit.read(item, index)) for item in (before, expected))
            with emit.when(emit(f"icmp eq i{8 * width_of(value.element)} {old}, {wanted}")):
                emit.do(f"store {value.kind} {emit.read(value, index)}, ptr {place}, align 1")
        return before

    @contextlib.contextmanager
    def _lane(
        self, access: str, operation: Operation, pointer: Value, mask: Value | None, index: Index
    ) -> Iterator[tuple[str, str]]:
        """A stray access is noted, and is still made if it lies in the GPU's memory, as it would be there."""
        emit, width = self._emit, width_of(pointer.element[1:])
        self.sites.append(Site(access, *operation.place, pointer.origin, pointer.element[1:]))
        memory = self.constant(State.MEMORY), self.constant(State.MEMORY_SIZE)
        own = (
            memory
            if pointer.origin is None
            else tuple(self.argument(pointer.origin, word) for word in (1, 2))
        )
        with emit.when(emit.read(mask, index) if mask else "true"):
            address = emit.read(pointer, index)
            inside, mapped = (self._is_within(address, width, *bounds) for bounds in (own, memory))
            with emit.when(emit(f"xor i1 {inside}, true")):
                emit.do(f"store i64 {emit(f'or i64 {address}, {1 << 62}')}, ptr {self._site_word(0)}")
            allowed = "true" if access == "load" else self.stores()
            with emit.when(emit(f"and i1 {allowed}, {emit(f'or i1 {inside}, {mapped}')}")):
                yield address, emit(f"inttoptr i64 {address} to ptr")

    def _is_within(self, address: str, width: int, start: str, size: str) -> str:
        emit = self._emit
        room = emit.at_entry(f"call i64 @llvm.usub.sat.i64(i64 {size}, i64 {width - 1})")
        emit.declarations["llvm.usub.sat.i64"] = "declare i64 @llvm.usub.sat.i64(i64, i64)"
        return emit(f"icmp ult i64 {emit(f'sub i64 {address}, {start}')}, {room}")

    def _site_word(self, word: int) -> str:
        return self.state(State.SITES + WORDS_A_SITE * (len(self.sites) - 1) + word)

    def _bits(self, element: str, name: str) -> str:
        kind = machine_type(element)
        return self._emit(
            f"{'zext' if kind == 'i1' else 'bitcast'} {kind} {name} to i{8 * width_of(element)}"
        )

    @contextlib.contextmanager
    def _notes(self, address: str, is_wanted: str = "true") -> Iterator[tuple[str, str]]:
        """Yield where an address's notes of its writer and its reader lie, if races are looked for."""
        emit, shadow = self._emit, self.constant(State.SHADOW)
        is_on = emit.at_entry(f"and i1 {is_wanted}, {emit.at_entry(f'icmp ne i64 {shadow}, 0')}")
        offset = emit(f"sub i64 {address}, {self.constant(State.MEMORY)}")
        with emit.when(
            emit(f"and i1 {is_on}, {emit(f'icmp ult i64 {offset}, {self.constant(State.MEMORY_SIZE)}')}")
        ):
            start = emit(f"add i64 {shadow}, {emit(f'mul i64 {offset}, {SHADOW_SCALE}')}")
            writer = emit(f"inttoptr i64 {start} to ptr")
            yield writer, emit(f"getelementptr i32, ptr {writer}, i64 1")

    def _read_note(self, place: str) -> tuple[str, str]:
        """Return whether it names another program of this launch, and whether that one changed the value."""
        emit = self._emit
        note = emit(f"load i32, ptr {place}")
        stamp = emit(f"zext i32 {emit(f'lshr i32 {note}, 1')} to i64")
        is_recent = emit(f"icmp uge i64 {stamp}, {self.constant(State.STAMP)}")
        is_another = emit(f"and i1 {is_recent}, {emit(f'icmp ne i64 {stamp}, {self._stamp}')}")
        return is_another, emit(f"trunc i32 {note} to i1")

    def _write_note(self, place: str, has_changed: str) -> None:
        emit = self._emit
        stamp = emit(f"shl i32 {emit(f'trunc i64 {self._stamp} to i32')}, 1")
        emit.do(f"store i32 {emit(f'or i32 {stamp}, ' + emit(f'zext i1 {has_changed} to i32'))}, ptr {place}")

    def _race_if(self, condition: str, address: str) -> None:
        emit = self._emit
        with emit.when(emit(f"icmp ugt i1 {condition}, {emit(f'load i1, ptr {self._may_be_ordered}')}")):
            emit.do(f"store i64 {address}, ptr {self._site_word(1)}")

    def _watch_load(self, address: str, origin: int) -> None:
        emit = self._emit
        with self._notes(address, emit.at_entry(f"icmp ne i64 {self.argument(origin, 3)}, 0")) as (
            writer,
            reader,
        ):
            self._race_if(emit(f"and i1 {', '.join(self._read_note(writer))}"), address)
            with emit.when(emit(f"xor i1 {self._read_note(reader)[0]}, true")):
                self._write_note(reader, "false")

    def _watch_store(self, address: str, place: str, element: str, new: str) -> None:
        emit, kind = self._emit, f"i{8 * width_of(element)}"
        with self._notes(address) as (writer, reader):
            differs = emit(
                f"icmp ne {kind} {emit(f'load {kind}, ptr {place}, align 1')}, {self._bits(element, new)}"
            )
            is_shared = emit(f"or i1 {self._read_note(writer)[0]}, {self._read_note(reader)[0]}")
            self._race_if(emit(f"and i1 {is_shared}, {differs}"), address)
            self._write_note(writer, differs)
