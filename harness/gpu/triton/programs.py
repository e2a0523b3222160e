"""A kernel as machine code for this host. LLVM comes with numba, which vLLM needs, so no compiler does."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from vllm_harness.gpu import memory
from vllm_harness.gpu.triton.accesses import SHADOW_SCALE, WORDS_A_SITE, Site, State
from vllm_harness.gpu.triton.ir import Type, Untranslatable
from vllm_harness.gpu.triton.store import remembered
from vllm_harness.gpu.triton.translation import translate
from vllm_harness.gpu.triton.turns import Turns, Words

_TURNS = 2_000_000  # of `while` loops, in one launch, or in one program where they wait for each other
_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)
_FLOATS = {"f32": "<f4x", "f64": "<d", "f16": "<e6x"}
_STRAY = 1 << 62  # set in a noted address, which could otherwise be zero


class Pointer(NamedTuple):
    address: int
    start: int = 0  # of its storage
    size: int = 0


class Fault(NamedTuple):
    site: Site
    address: int
    is_race: bool


@dataclass(frozen=True)
class _Code:
    machine_code: bytes
    parameters: list[Type]
    sites: list[Site]
    scratch_bytes: int
    waits: bool


@functools.cache
def _host() -> tuple[Any, Any, str]:
    """The target machine, the engine that holds loaded code, and what machine code depends on."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machines = [
        llvm.Target.from_default_triple().create_target_machine(cpu, features, opt=1, jit=True)
        for _ in range(2)
    ]
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machines[1])
    return machines[0], engine, f"{llvmlite.__version__} {cpu} {features}"


def _build(text: str, name: str) -> _Code | str:
    """A string says what cannot be translated."""
    try:
        translation = translate(text, name)
    except Untranslatable as what:
        return str(what)
    machine = _host()[0]
    module = llvm.parse_assembly(translation.source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    code = machine.emit_object(module)
    return _Code(
        code, translation.parameters, translation.sites, translation.scratch_bytes, translation.waits
    )


class Program:
    _next_stamp = 1

    def __init__(self, text: str, *, has_tf32: bool) -> None:
        text = text if has_tf32 else text.replace("inputPrecision = tf32", "inputPrecision = ieee")
        _, engine, host = _host()
        name = "kernel_" + hashlib.sha256(text.encode()).hexdigest()[:24]
        code = remembered(f"{name} {host}", lambda: _build(text, name))
        if isinstance(code, str):
            raise Untranslatable(code)
        self.parameters, self.sites = code.parameters, code.sites
        engine.add_object_file(llvm.ObjectFileRef.from_data(code.machine_code))
        engine.finalize_object()
        address, scratch_bytes = engine.get_function_address(name), code.scratch_bytes + 64
        self._function, self._scratch = _FUNCTION(address), memory.reserve(scratch_bytes)
        self._turns = Turns(address, scratch_bytes) if code.waits else None
        self._stored_into = {
            site.origin for site in self.sites if site.access == "store" and site.origin is not None
        }

    def packed(self, arguments: Sequence[Pointer | float]) -> bytes:
        words, stored_into = [], [arguments[number] for number in self._stored_into]
        changing = {item.start for item in stored_into if isinstance(item, Pointer)}
        for kind, value in zip(self.parameters, arguments, strict=True):
            if isinstance(value, Pointer):
                words.append(struct.pack("<4Q", *value, value.start in changing))
            elif kind.element in _FLOATS or kind.element == "bf16":
                words.append(_float_bits(kind.element, value) + bytes(24))
            else:
                words.append(struct.pack("<Q24x", int(value) % 2**64))
        return b"".join(words)

    def run(
        self, packed: bytes, grid: Sequence[int], programs: range, *, races: bool, stores: bool = True
    ) -> list[Fault]:
        shadow = memory.shadow(SHADOW_SCALE) if races else 0
        stamp = Program._next_stamp - programs.start
        Program._next_stamp += len(programs) if shadow else 0
        given = (
            *grid,
            programs.start,
            programs.stop,
            memory.START,
            memory.SIZE,
            shadow,
            stamp,
            _TURNS,
            stores,
        )
        state = (ctypes.c_int64 * (State.SITES + WORDS_A_SITE * len(self.sites)))(*given)
        if self._turns:
            return [fault for own in self._turns.run(packed, state, programs) for fault in self._faults(own)]
        self._function(packed, state, self._scratch)
        return self._faults(state)

    def _faults(self, state: Words) -> list[Fault]:
        if state[State.PATIENCE] < 0:
            raise Untranslatable("a `while` loop that does not end")
        if line := state[State.FAILED_ASSERT]:
            raise AssertionError(f"a device-side assert failed at line {line}")
        noted = state[State.SITES :]
        return [
            Fault(self.sites[word // WORDS_A_SITE], address & ~_STRAY, is_race=bool(word % WORDS_A_SITE))
            for word, address in (enumerate(noted) if any(noted) else ())
            if address
        ]


def _float_bits(element: str, value: float) -> bytes:
    if element == "bf16":
        return bytes(ctypes.c_float(value))[2:] + bytes(6)
    return struct.pack(_FLOATS[element], ctypes.c_float(value).value if element == "f32" else value)


program_of = functools.cache(Program)
