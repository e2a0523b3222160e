"""Gives a process its software GPU, as Python starts."""

from __future__ import annotations

import _imp
import contextlib
import functools
import os
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from vllm_harness.gpu import SoftwareGpu, memory
from vllm_harness.gpu.errors import passes_on
from vllm_harness.gpu.models import GPUS
from vllm_harness.gpu.patching import after_import
from vllm_harness.inside import probes
from vllm_harness.inside.errors import PLUGIN_ROOTS, vllm_folder
from vllm_harness.inside.executing.journal import Journal
from vllm_harness.inside.executing.missing import watch_hub
from vllm_harness.inside.network import confine_to_loopback
from vllm_harness.inside.vllm_on_gpu import install_for_vllm
from vllm_harness.records.execution import ExecSetup
from vllm_harness.records.testing import PROBES_VARIABLE


def start(setup: ExecSetup) -> None:
    if setup.offline:
        confine_to_loopback()
    if setup.probes:
        probes.install(setup.probes, os.environ.get(PROBES_VARIABLE, f"{setup.folder}/probes"))
    if setup.checkout:
        _name_files_as_the_user_does(Path(setup.checkout, "vllm"))
    if not setup.gpu:
        return
    folder = Path(setup.folder)
    gpu = install_for_vllm(GPUS[setup.gpu].with_memory(setup.memory_mib), folder, count=setup.count)
    journal = Journal(folder / "journal")
    after_import("huggingface_hub.errors", lambda errors: watch_hub(errors, journal.add_hub_error))
    memory.keep_for_ever(mode := gpu.mode("values", log=journal))
    mode.__enter__()
    after_import("torch", _prepare_torch)
    after_import("vllm.v1.worker.gpu_worker", functools.partial(_rehearse_start_up, gpu))


def _name_files_as_the_user_does(package: Path) -> None:
    """A checkout is imported through a tree of links. Tracebacks and breakpoints need its own paths."""
    usual, links = SourceFileLoader.get_code, f"{vllm_folder()}/"
    PLUGIN_ROOTS[str(package)] = "vllm"

    @passes_on
    def get_code(loader: SourceFileLoader, name: str) -> Any:
        code = usual(loader, name)
        if loader.path.startswith(links) and (own := package / loader.path.removeprefix(links)).exists():
            _imp._fix_co_filename(code, str(own))  # type: ignore[attr-defined]
        return code

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


def _prepare_torch(torch: Any) -> None:
    from vllm_harness.gpu import tracing

    tracing.trace()
    # OpenMP hangs in a fork of a process that has used it, and what a GPU would compute now does use it.
    os.register_at_fork(after_in_child=lambda: torch.cuda._initialized and torch.set_num_threads(1))


def _rehearse_start_up(gpu: SoftwareGpu, _module: Any) -> None:
    """Computing a worker's dummy passes would take minutes. After start-up, other ranks may wait for them."""
    from vllm_harness.inside.engine.forward_passes import calls_under_way, run_passes_within

    starting = calls_under_way("determine_available_memory", "compile_or_warm_up_model")
    run_passes_within(lambda: gpu.rehearsal() if starting else contextlib.nullcontext())
