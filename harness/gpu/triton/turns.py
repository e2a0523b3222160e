"""Runs programs that wait for each other. Each has its own stack, and they take turns in one thread."""

from __future__ import annotations

import collections
import ctypes

from vllm_harness.gpu import memory
from vllm_harness.gpu.triton.accesses import State
from vllm_harness.gpu.triton.ir import Untranslatable

Words = ctypes.Array[ctypes.c_int64]

_STACK_BYTES = 8 << 20
_MOST_WAITING = 8192  # more programs than any GPU holds at once
_MOST_TURNS = 1_000_000  # in a row, in which no program ends
# glibc's ucontext_t on x86-64, in words: its size with room to spare, and the fields that we set.
_CONTEXT_WORDS, _LINK, _STACK, _STACK_SIZE = 512, 1, 2, 4
_libc = ctypes.CDLL(None)


class _Seat:
    """What one unfinished program holds."""

    def __init__(self, scratch_bytes: int) -> None:
        self.stack, self.scratch = memory.reserve(_STACK_BYTES), memory.reserve(scratch_bytes)
        self.context = (ctypes.c_int64 * _CONTEXT_WORDS)()


class Turns:
    """Runs one kernel. A program gives up its turn in each pass of a `while` loop that polls memory."""

    def __init__(self, function: int, scratch_bytes: int) -> None:
        self._function, self._scratch_bytes = function, scratch_bytes
        self._launch = (ctypes.c_int64 * _CONTEXT_WORDS)()
        self._free: list[_Seat] = []

    def run(self, packed: bytes, state: Words, programs: range) -> list[Words]:
        """Run the programs to their ends, and return each one's own copy of `state`."""
        unstarted, turns = iter(programs), 0
        waiting: collections.deque[tuple[_Seat, Words]] = collections.deque()
        ended: list[Words] = []
        while (program := next(unstarted, None)) is not None or waiting:
            seat, own = waiting.popleft() if program is None else self._seated(packed, state, program)
            own[State.WAITS] = 0
            _libc.swapcontext(self._launch, seat.context)
            if own[State.WAITS]:
                waiting.append((seat, own))
                turns += 1
            else:
                self._free.append(seat)
                ended.append(own)
                turns = 0
            if len(waiting) > _MOST_WAITING or turns > _MOST_TURNS:
                self._free += [seat for seat, _ in waiting]
                raise Untranslatable("programs that never stop waiting for each other")
        return ended

    def _seated(self, packed: bytes, state: Words, program: int) -> tuple[_Seat, Words]:
        seat = self._free.pop() if self._free else _Seat(self._scratch_bytes)
        own, context, launch = (
            type(state).from_buffer_copy(state),
            seat.context,
            ctypes.addressof(self._launch),
        )
        own[State.FIRST], own[State.END] = program, program + 1
        own[State.OWN_CONTEXT], own[State.LAUNCH_CONTEXT] = ctypes.addressof(context), launch
        _libc.getcontext(context)
        context[_LINK], context[_STACK], context[_STACK_SIZE] = launch, seat.stack, _STACK_BYTES
        function, scratch = ctypes.c_void_p(self._function), ctypes.c_void_p(seat.scratch)
        _libc.makecontext(context, function, 3, ctypes.c_char_p(packed), own, scratch)
        return seat, own
