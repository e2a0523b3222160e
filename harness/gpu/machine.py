"""Installs the software GPU in this process, and switches it between its modes."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from vllm_harness.gpu.device import DEVICE, ModeName, Work
from vllm_harness.gpu.errors import CannotInstall
from vllm_harness.gpu.log import Log
from vllm_harness.gpu.models import GPUS, Gpu
from vllm_harness.gpu.patching import after_import, replace, returning


class SoftwareGpu:
    """What `install` returns."""

    def __init__(self, model: Gpu) -> None:
        self.model = model

    @property
    def count(self) -> int:
        return DEVICE.count

    @property
    def log(self) -> Log:
        """The log of the current mode."""
        return DEVICE.log

    @property
    def computes_values(self) -> bool:
        return DEVICE.values

    @contextlib.contextmanager
    def mode(
        self, name: ModeName, *, sanitize: bool = False, count: int | None = None, log: Log | None = None
    ) -> Iterator[Log]:
        """Set how much is computed, for every thread. Yield the log: a new one, unless one is given.

        "values" computes everything. "shapes" computes only the small tensors that steer control flow.
        "allocations" is like "shapes", but launches no Triton kernel and never runs out of memory.
        With `sanitize`, new float tensors hold NaN, and Triton kernels are checked for races.
        `count` changes the number of GPUs.
        """
        with _scoped(mode=name, sanitizes=sanitize, count=count or DEVICE.count, log=log or Log()):
            yield DEVICE.log

    def rehearsal(self) -> contextlib.AbstractContextManager[None]:
        """Skip the values of a pass whose results are thrown away. What it captures in graphs is kept."""
        return _scoped(rehearses=True)

    def enqueue(self, work: Work) -> None:
        """Run `work` as a kernel would be: now, or on each replay of the graph that is being captured."""
        DEVICE.do(work)


@contextlib.contextmanager
def _scoped(**fields: Any) -> Iterator[None]:
    before = {name: getattr(DEVICE, name) for name in fields}
    vars(DEVICE).update(fields)
    try:
        yield
    finally:
        vars(DEVICE).update(before)


_installed: list[SoftwareGpu] = []


def installed() -> SoftwareGpu | None:
    """Return this process's software GPU, or None if it has none."""
    return _installed[0] if _installed else None


def install(
    model: str | Gpu,
    *,
    folder: Path,
    count: int = 1,
    extensions: Iterable[Path] = (),
    release: str = "",
    name_of_file: Callable[[str], str | None] = lambda _: None,
    runs_triton: bool = True,
) -> SoftwareGpu:
    """Give this process a software GPU, which hides any real one. Call it before torch is imported.

    Processes that are to exchange data through NCCL share one `folder`. `extensions` are the libraries of
    compiled operators that will be loaded, and `release` is the release of vLLM that they come from.
    `name_of_file` shortens the paths of kernels in the log. Without `runs_triton`, Triton is only told which
    GPU there is, and its kernels are left to the caller.
    """
    if "torch" in sys.modules or _installed:
        raise CannotInstall("the software GPU must be installed once, before torch is imported")
    from vllm_harness.gpu.cuda.nvml import load_nvml
    from vllm_harness.gpu.cuda.runtime import load_cuda
    from vllm_harness.gpu.libraries import stand_in_for_compilers
    from vllm_harness.gpu.ranks.nccl import load_nccl

    if runs_triton:  # Triton's own interpreter would run kernels with none of our checks
        os.environ.pop("TRITON_INTERPRET", None)
    DEVICE.gpu = GPUS[model] if isinstance(model, str) else model
    DEVICE.count, DEVICE.folder = count, folder.absolute()
    DEVICE.release, DEVICE.name_of_file = release, name_of_file
    load_cuda(extensions)
    load_nvml()
    load_nccl()
    stand_in_for_compilers()
    after_import("torch", functools.partial(_attach_to_torch, runs_triton))
    after_import("triton", lambda _: "torch" in sys.modules or importlib.import_module("torch"))
    _installed.append(SoftwareGpu(DEVICE.gpu))
    return _installed[0]


def _attach_to_torch(runs_triton: bool, torch: Any) -> None:
    from vllm_harness.gpu import operators, tensors, toolchain
    from vllm_harness.gpu.references import entry_points
    from vllm_harness.gpu.triton import launches

    # torch asks for the number of GPUs once, and a mode may change it.
    for owner, name in (
        (torch.cuda, "device_count"),
        (torch.cuda, "_device_count_nvml"),
        (torch.accelerator, "device_count"),
    ):
        replace(owner, name, lambda: DEVICE.visible_count())
    replace(torch.cuda, "_is_in_bad_fork", returning(False))  # unlike a real context, ours survives a fork
    DEVICE.current_stream = lambda: torch._C._cuda_getCurrentRawStream(-1)
    DEVICE.around_replay = tensors.plain_torch
    toolchain.simulate_toolchain()
    operators.hook_operators()
    entry_points.hook_libraries()
    launches.simulate_triton_driver()
    if runs_triton:
        launches.simulate_triton()
