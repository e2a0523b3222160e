"""Test your own attention kernel: in a Hypothesis test of yours, or with `--kernel MODULE:ATTR`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from vllm_harness.errors import HarnessError
from vllm_harness.kernels import interpreter
from vllm_harness.kernels.batch import Batch
from vllm_harness.kernels.examination import Adapter, examine
from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.strategies.kernel.specs import BLOCK_SIZES, HEAD_SIZES, KernelSpec, Rule

__all__ = ["Batch", "Kernel", "attention_kernel", "check_kernel"]


@dataclass(frozen=True)
class Kernel:
    spec: KernelSpec
    adapter: Adapter


def attention_kernel(
    *,
    supports: Iterable[str] = (),
    requires: Iterable[str] = (),
    head_sizes: Iterable[int] | None = None,
    block_sizes: Iterable[int] | None = None,
    precondition: Callable[[KernelCase], bool] | None = None,
) -> Callable[[Adapter], Kernel]:
    """Declare a function that runs a kernel on a Batch, and the features that the kernel takes.

    With no features it gets float32 decodes with one query head for each KV head.
    """
    if isinstance(supports, str) or isinstance(requires, str):
        raise TypeError("supports and requires are lists of feature names, not strings")
    required = frozenset(requires) | ({"half_precision"} if "bfloat16" in requires else set())
    sizes = HEAD_SIZES if head_sizes is None else tuple((size, 0) for size in head_sizes)
    blocks = BLOCK_SIZES if block_sizes is None else tuple(block_sizes)
    if not (sizes and blocks):
        raise ValueError("head_sizes and block_sizes must not be empty")
    # A size that is asked for by name is supported.
    odd = {name for name, given in (("odd_head_size", head_sizes), ("odd_block_size", block_sizes)) if given}

    def declare(adapter: Adapter) -> Kernel:
        spec = KernelSpec(
            name=f"{adapter.__module__}:{adapter.__name__}",
            where=f"{Path(adapter.__code__.co_filename).name}:{adapter.__name__}",
            supports=frozenset(supports) | odd,
            requires=required,
            preconditions={"its precondition": cast(Rule, precondition)} if precondition else {},
            head_sizes=sizes,
            block_sizes=blocks,
        )
        return Kernel(spec, adapter)

    return declare


def check_kernel(kernel: Kernel, case: KernelCase, *, device: str = "cpu") -> None:
    """Raise AssertionError if the kernel gets the case wrong, or OutOfBounds if it strays.

    On the CPU, Triton kernels are interpreted from then on, in the whole process.
    """
    if objection := kernel.spec.objection(case):
        raise ValueError(f"{objection}; draw cases with kernel_cases(kernel)")
    if device == "cpu":
        _start_interpreter()
    elif interpreter.installed():
        raise HarnessError("this process already interprets Triton kernels, so it cannot run them on a GPU")
    for fault in examine(kernel.adapter, case, device)["faults"].values():
        raise AssertionError(f"{fault} [{case.describe()}]")


@functools.cache
def _start_interpreter() -> None:
    interpreter.install()
    interpreter.self_test()
