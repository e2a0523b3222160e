"""Runs kernel cases: on the interpreter, with vLLM imported on a simulated GPU, or on a real GPU."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton

from vllm_harness.errors import HarnessError
from vllm_harness.gpu.errors import KernelFailure, passes_on
from vllm_harness.gpu.own_work import OwnWork
from vllm_harness.gpu.patching import replace
from vllm_harness.inside.errors import one_line, outcome_of, vllm_path
from vllm_harness.inside.gpu_logs import site_of
from vllm_harness.inside.handler import Handler
from vllm_harness.inside.plugins import import_user_module
from vllm_harness.inside.statements import without_values
from vllm_harness.kernels import interpreter
from vllm_harness.kernels.adapters.registry import load_adapter
from vllm_harness.kernels.adapters.target import Lacks
from vllm_harness.kernels.api import Kernel
from vllm_harness.kernels.examination import Adapter, examine
from vllm_harness.kernels.operators.examination import examine_operator
from vllm_harness.records.facts.kernel import OUTSIDE_DECLARATION, Declaration, KernelFacts, OwnKernelFacts
from vllm_harness.records.outcome import ErrorSite, Outcome
from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.strategies.kernel.specs import KernelSpec
from vllm_harness.strategies.operator.case import OperatorCase

AnyCase = KernelCase | OperatorCase
STAGE = "kernel"
_MEMORY_FAULTS = ("an illegal memory access", "misaligned address")  # in CUDA's words


class KernelHandler(Handler):
    def __init__(self, setup: dict[str, str]) -> None:
        super().__init__(setup)
        self._device = setup["device"]
        if self._device == "cpu":
            interpreter.install()
            interpreter.self_test()
            _count_interpreting_as_ours()
            importlib.import_module("vllm.platforms")

    def prepare(self, case: AnyCase) -> None:
        """Not on a GPU, where an import may start CUDA."""
        if self._device == "cpu":
            import_kernel_of(case)

    def run(self, case: AnyCase) -> Outcome:
        if self._device != "cpu" and not torch.cuda.is_available():
            raise HarnessError("--device cuda needs a GPU, and the target's torch finds none")
        if isinstance(case, OperatorCase):
            return self._attempt(lambda: examine_operator(case), case)
        if case.spec is None:
            return self._run_own(case)
        if case.spec.gpu_only and self._device == "cpu":
            return Outcome("unsupported", STAGE, f"{case.kernel} needs --device cuda")
        return self._examine(load_adapter(case.kernel), case)

    def parts(self, case: AnyCase) -> set[str]:
        return {"kernel", f"kernel:{case.kernel}"}

    def reusable(self, case: AnyCase, outcome: Outcome) -> bool:
        # After a fault on a GPU, every later call in the process fails too.
        return self._device == "cpu" or outcome.error is None

    def _run_own(self, case: KernelCase) -> Outcome:
        module, _, name = case.kernel.rpartition(":")
        kernel = getattr(import_user_module(module), name, None)
        if not isinstance(kernel, Kernel):
            problem = f"has no {name}" if kernel is None else f"has a {name} without @attention_kernel(...)"
            raise HarnessError(f"cannot test {case.kernel}: {module} {problem}")
        spec = kernel.spec
        sized = (case.head_size, case.value_size) in spec.head_sizes and case.block_size in spec.block_sizes
        if spec.objection(case) or not sized:
            outcome = Outcome("unsupported", STAGE, OUTSIDE_DECLARATION)
        else:
            outcome = self._examine(kernel.adapter, case)
        return dataclasses.replace(
            outcome, facts={**outcome.facts, **OwnKernelFacts(declared=_declared(spec))}
        )

    def _examine(self, adapter: Adapter, case: KernelCase) -> Outcome:
        try:
            return self._attempt(
                lambda: examine(adapter, case, self._device), case, None if case.spec else adapter
            )
        finally:
            if self._device != "cpu" and case.high_pages:
                with contextlib.suppress(RuntimeError):  # after a fault, this fails like every other call
                    torch.cuda.empty_cache()

    def _attempt(
        self, measure: Callable[[], KernelFacts], case: AnyCase, own: Adapter | None = None
    ) -> Outcome:
        try:
            return Outcome("accepted", STAGE, facts=dict(measure()))
        except KernelFailure as failure:
            return outcome_of(failure, STAGE)
        except interpreter.OutOfBounds as stray:
            fault, file = stray.fault, vllm_path(stray.file) or Path(stray.file).name
            cause = f"{fault['access']} outside {fault['argument']}"  # stored ids rest on these words
            site = dataclasses.replace(site_of(fault, cause), file=file)
            return Outcome("crashed", STAGE, f"{cause}, {fault['detail']}, at {file}:{fault['line']}", site)
        except (Lacks, interpreter.NotInterpretable) as gap:
            return Outcome("unsupported", STAGE, str(gap))
        except (torch.OutOfMemoryError, triton.runtime.OutOfResources):
            return Outcome("unsupported", STAGE, "the case does not fit this GPU's memory or shared memory")
        except Exception as error:
            return _failure(error, case, own)


def _count_interpreting_as_ours() -> None:
    interpret = triton.JITFunction.run

    @passes_on
    def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        with OwnWork(f"interpreting the kernel {kernel.fn.__name__}"):
            return interpret(kernel, *args, **kwargs)

    replace(triton.JITFunction, "run", launch)


def import_kernel_of(case: AnyCase) -> None:
    """A failed import is met again by its cases."""
    if case.spec and not getattr(case.spec, "gpu_only", False):
        with contextlib.suppress(Exception):
            importlib.import_module(case.spec.where.partition(".py:")[0].replace("/", "."))


def _declared(spec: KernelSpec) -> Declaration:
    return Declaration(
        where=spec.where,
        head_sizes=list(spec.head_sizes),
        block_sizes=list(spec.block_sizes),
        supports=sorted(spec.supports),
        requires=sorted(spec.requires),
    )


def _failure(error: Exception, case: AnyCase, own: Adapter | None) -> Outcome:
    if fault := next((words for words in _MEMORY_FAULTS if words in str(error)), None):
        # A GPU reports it at some later call, so the traceback says nothing of the place.
        file, _, function = (case.spec.where if case.spec else case.kernel).rpartition(":")
        return Outcome("crashed", STAGE, fault, ErrorSite("OutOfBounds", file, function, template=fault))
    outcome = _failure_of_own(error, own) if own else outcome_of(error, STAGE)
    if outcome.error and isinstance(error, triton.CompilationError):
        # The compiler wraps the error that the interpreter raises bare; a known finding must match both.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        site = dataclasses.replace(outcome.error, template=without_values(one_line(cause)))
        return dataclasses.replace(outcome, message=one_line(cause), error=site)
    return outcome


def _failure_of_own(error: Exception, adapter: Adapter) -> Outcome:
    code = adapter.__code__
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == code.co_filename
    ]
    if not frames:
        raise error
    site = ErrorSite(
        type(error).__name__,
        Path(code.co_filename).name,
        frames[-1].name,
        frames[-1].lineno or 0,
        template=without_values(one_line(error)),
        traceback="".join(traceback.format_exception(error)),
    )
    return Outcome("crashed", STAGE, one_line(error), site)
