"""Triton for a GPU that is not there: launches are skipped, or compiled for it and not run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from vllm_harness.inside.engine.patching import replace, returning
from vllm_harness.strategies.gpus import Gpu

_REAL_RUN = JITFunction.run


class _Driver:
    def __init__(self, gpu: Gpu) -> None:
        properties = {
            "max_shared_mem": gpu.shared_memory,
            "multiprocessor_count": gpu.multiprocessors,
            "warpSize": 32,
        }
        self.utils = self
        self.get_device_properties = returning(properties | {"max_num_regs": 65536})
        self.get_current_target = returning(GPUTarget("cuda", gpu.sm, 32))
        self.get_current_device = self.get_current_stream = returning(0)
        self.get_active_torch_device = returning(torch.device("cuda:0"))
        self.get_device_interface = returning(torch.cuda)


def simulate_triton_driver(gpu: Gpu) -> None:
    triton.runtime.driver.set_active(_Driver(gpu))


def skip_triton_launches() -> None:
    replace(JITFunction, "run", returning())
    replace(Autotuner, "run", returning())


@contextlib.contextmanager
def compiling_launches(compiled: Callable[[Any, Callable[[], Any]], None]) -> Iterator[None]:
    """For each launch, `compiled` gets the kernel and a function that compiles it."""

    def run(kernel: Any, *args: Any, **kwargs: Any) -> None:
        compiled(kernel, lambda: _REAL_RUN(kernel, *args, **kwargs | {"warmup": True}))

    skipping = JITFunction.run
    JITFunction.run = run
    try:
        yield
    finally:
        JITFunction.run = skipping
