"""Triton's launcher, on the software GPU. Its own code still binds and specialises each launch."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.testing
from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner, JITFunction, OutOfResources

from vllm_harness.gpu.cuda.properties import MOST_BLOCKS, MOST_THREADS
from vllm_harness.gpu.device import DEVICE
from vllm_harness.gpu.errors import KernelFailure, passes_on
from vllm_harness.gpu.log import KernelFault
from vllm_harness.gpu.own_work import OwnWork
from vllm_harness.gpu.patching import replace, returning
from vllm_harness.gpu.triton.compiler import Compiled, compiled
from vllm_harness.gpu.triton.ir import Untranslatable
from vllm_harness.gpu.triton.overflow import can_wrap, has_wrapped, wraps_in
from vllm_harness.gpu.triton.programs import Fault, Pointer, Program, program_of

_running = threading.RLock()  # a program's scratch memory serves one launch at a time
os.register_at_fork(
    before=_running.acquire, after_in_parent=_running.release, after_in_child=_running.release
)
_TENSOR_MEMORY = 512  # columns, on Blackwell
_MOST_ELEMENTS = 1 << 22  # that shapes mode computes in one launch that reads floats


class _DoesNotFit(KernelFailure, OutOfResources):  # type: ignore[misc]
    """vLLM, like the autotuner, may catch Triton's own error and try smaller tiles."""

    __str__ = KernelFailure.__str__


class Kernel:
    """It is compiled at its first launch, since warm-up asks for many kernels that get none."""

    function = packed_metadata = n_regs = n_spills = 0

    def __init__(self, source: Any, target: Any = None, options: Any = None, **_: Any) -> None:
        self.src, self.name, self._target, self._options = source, source.name, target, options
        code = source.fn.fn.__code__
        self._file = DEVICE.name_of_file(code.co_filename) or source.fn.fn.__module__
        self._names: list[str] = []
        self._probed: set[object] = set()

    @functools.cached_property
    def _compiled(self) -> Compiled:
        with OwnWork(f"compiling the kernel {self.name}"):
            result, gpu = compiled(self.src, self._target, self._options), DEVICE.gpu
        on_gpu = f"{gpu.name} (SM{gpu.sm})"
        if result.error:
            message = f"{self.name} cannot compile for {on_gpu}: {result.error}"
            raise KernelFailure(self._file, self.name, "cannot compile", message, result.error)
        if (threads := 32 * self._options.get("num_warps", 4)) > MOST_THREADS:
            message = f"{self.name} needs {threads:,} threads in a block, and the limit is {MOST_THREADS:,}"
            raise _DoesNotFit(self._file, self.name, "it has too many warps", message)
        for need, room, unit in (
            (result.shared_memory, gpu.shared_memory, "bytes of shared memory"),
            (result.tensor_memory, _TENSOR_MEMORY, "columns of tensor memory"),
        ):
            if need > room:
                # The width is part of the cause, or a known overflow in float32 would hide one in bfloat16.
                cause = f"{_value_bytes(self.src.signature)}-byte values do not fit {room} {unit}"
                raise _DoesNotFit(
                    self._file,
                    self.name,
                    cause,
                    f"{self.name} needs {need:,} {unit}, and {on_gpu} has {room:,}",
                )
        return result

    @property
    def metadata(self) -> SimpleNamespace:
        return SimpleNamespace(shared=self._compiled.shared_memory, **self._options)

    def _init_handles(self) -> None:
        """Triton's name for loading it."""

    def launch_metadata(self, *_: Any) -> None:
        return None

    def __getitem__(self, grid: Sequence[int]) -> Any:
        return lambda *args, stream=None: self.launch((*grid, 1, 1)[:3], args)

    def run(self, *words: Any) -> None:
        """After the grid come a stream, a handle, metadata and hooks."""
        self.launch(words[:3], words[9:])

    @passes_on
    def launch(self, sizes: Sequence[int], given: Sequence[Any]) -> None:
        result, grid = self._compiled, [int(size) for size in sizes]
        named = [
            item
            for name, value in zip(self.src.signature, given, strict=True)
            for item in _flat(name, self.src.signature[name], value)
        ]
        self._names, programs = [name for name, _ in named], math.prod(grid)
        if not all(0 <= size <= most for size, most in zip(grid, MOST_BLOCKS, strict=True)):
            message = f"{self.name} is launched on a grid of {tuple(grid)}, and the limit is {MOST_BLOCKS}"
            raise KernelFailure(self._file, self.name, "its grid is too large", message)
        log = DEVICE.log
        log.launches[f"{self._file}:{self.name}"] += 1
        if result.shared_memory:
            log.shared_memory[self.name] = max(result.shared_memory, log.shared_memory.get(self.name, 0))
        DEVICE.note_launch()
        is_cheap = not result.reads_floats or programs * result.largest_block <= _MOST_ELEMENTS
        arguments = [value for _, value in named]
        if programs and (DEVICE.values or (result.writes_integers and is_cheap and not result.multiplies)):
            DEVICE.do(functools.partial(self._execute, arguments, grid))
        elif programs and result.text and not DEVICE.captures and can_wrap(arguments):
            self._probe(arguments, grid)

    def _probe(self, arguments: list[Pointer | float], grid: list[int]) -> None:
        """Once for each size, since every layer makes the same launch."""
        sizes = (*grid, *(item.size if isinstance(item, Pointer) else item for item in arguments))
        if sizes not in self._probed:
            self._probed.add(sizes)
            try:
                with _running, OwnWork(f"running the kernel {self.name}"):
                    self._note(wraps_in(self._program(), arguments, grid), arguments)
            except (Untranslatable, AssertionError):  # its asserts, too, may rest on uncomputed values
                DEVICE.log.not_run.add(f"the search for 32-bit overflow in {self.name}")

    def _program(self) -> Program:
        if not self._compiled.text:
            raise Untranslatable("Gluon")
        with OwnWork(f"translating the kernel {self.name}"):
            return program_of(self._compiled.text, has_tf32=DEVICE.gpu.sm >= 80)

    def _execute(self, arguments: list[Pointer | float], grid: list[int]) -> None:
        try:
            program = self._program()
            with _running, OwnWork(f"running the kernel {self.name}"):
                packed, programs = program.packed(arguments), range(math.prod(grid))
                # Dummy requests share their slots, and what they write there is thrown away.
                faults = program.run(packed, grid, programs, races=DEVICE.sanitizes and not DEVICE.rehearses)
        except Untranslatable as what:
            DEVICE.leave_uncomputed(f"{self.name} ({what})")
            return
        self._note(faults, arguments)

    def _note(self, faults: list[Fault], arguments: list[Pointer | float]) -> None:
        for fault in faults:
            DEVICE.log.add_fault(self._described(fault, arguments))

    def _described(self, fault: Fault, arguments: list[Pointer | float]) -> KernelFault:
        site = fault.site
        pointer = None if site.origin is None else arguments[site.origin]
        detail = "outside the GPU's memory"
        if isinstance(pointer, Pointer):
            detail = f"at byte {fault.address - pointer.start:,} of {pointer.size:,}"
        return KernelFault(
            kind="race" if fault.is_race else "overflow" if has_wrapped(fault, arguments) else "stray",
            where=f"{self._file}:{self.name}",
            line=site.line,
            access=site.access,
            argument="a computed address" if site.origin is None else f"`{self._names[site.origin]}`",
            detail=detail,
        )


def _value_bytes(signature: dict[str, Any]) -> int:
    widths = {"*fp32": 4, "*fp16": 2, "*bf16": 2}
    return next(
        (widths[kind] for name, kind in signature.items() if kind in widths and name[:1].lower() == "q"), 2
    )


def _flat(name: str, kind: Any, value: Any) -> Iterator[tuple[str, Pointer | float]]:
    """The compiled function's own arguments: tuples spread out, and constants gone."""
    if isinstance(kind, tuple):
        for number, pair in enumerate(zip(kind, value, strict=True)):
            yield from _flat(f"{name}[{number}]", *pair)
    elif kind.startswith("tensordesc"):
        # Each is followed by its sizes and strides once more, as arguments of their own.
        yield from ((name, item) for item in (_pointer_to(value.base), *[*value.shape, *value.strides] * 2))
    elif kind != "constexpr":
        yield name, _pointer_to(value) if kind[0] == "*" else value


@passes_on
def _pointer_to(tensor: Any) -> Pointer:
    if not hasattr(tensor, "data_ptr"):
        return Pointer(int(tensor or 0))
    whole = _unwrapped(tensor)
    if not (whole.is_cuda or whole.is_pinned() or not whole.numel()):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    storage = whole.untyped_storage()
    return Pointer(tensor.data_ptr(), storage.data_ptr(), storage.nbytes())


def _unwrapped(item: Any) -> torch.Tensor:
    """Triton, torch's own kernels and triton_kernels each have a wrapper for tensors."""
    if isinstance(item, torch.Tensor):
        return item
    parts = (getattr(item, name, None) for name in ("base", "_tensor", "storage", "data"))
    if (inner := next((part for part in parts if part is not None), None)) is None:
        DEVICE.log.refuse(f"a Triton kernel is given a {type(item).__name__}, whose memory we cannot find")
    return _unwrapped(inner)


class _Driver:
    def __init__(self) -> None:
        gpu = DEVICE.gpu
        properties = {"max_shared_mem": gpu.shared_memory, "multiprocessor_count": gpu.multiprocessors}
        self.utils = self
        self.get_device_properties = returning(properties | {"warpSize": 32, "max_num_regs": 65536})
        self.get_current_target = returning(GPUTarget("cuda", gpu.sm, 32))
        self.get_current_device = self.get_current_stream = returning(0)
        self.set_current_device = torch.cuda.set_device
        self.get_active_torch_device = returning(torch.device("cuda:0"))
        self.get_benchmarker = returning(triton.testing.do_bench)
        self.get_empty_cache_for_benchmark = self.clear_cache = returning()
        self.get_device_interface = returning(torch.cuda)


def simulate_triton_driver() -> None:
    triton.runtime.driver.set_active(_Driver())


def simulate_triton() -> None:
    replace(triton.compiler, "compile", Kernel)
    run, prune = JITFunction.run, Autotuner.prune_configs

    @passes_on
    def run_unless_skipped(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        is_skipped = DEVICE.mode == "allocations" or DEVICE.thread.in_host_code
        DEVICE.thread.launches += DEVICE.thread.in_host_code
        return None if is_skipped else run(kernel, *args, **kwargs)

    def first_that_fits(tuner: Any, kwargs: dict[str, Any]) -> list[Any]:
        """Stands in for timing each configuration: all that fit the GPU tie."""
        configurations = prune(tuner, kwargs)
        for configuration in () if DEVICE.mode == "allocations" else configurations:
            try:
                asked = kwargs | configuration.all_kwargs() | {"warmup": True}
                tuner.fn.run(*tuner.nargs.values(), **asked).metadata  # noqa: B018
            except KernelFailure:
                continue
            return [configuration]
        return list(configurations[:1])

    replace(JITFunction, "run", run_unless_skipped)
    replace(Autotuner, "prune_configs", first_that_fits)
    replace(Autotuner, "_bench", returning([1.0, 1.0, 1.0]))
    replace(Autotuner, "check_disk_cache", lambda _tuner, _key, _configurations, measure: measure())
