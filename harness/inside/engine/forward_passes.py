"""Skips the forward passes of start-up (profiling, warm-up, graph capture), which need a real GPU."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable
from typing import Any

import torch

from vllm_harness.inside.engine.patching import after_import, replace, replace_present, returning


def skip_forward_passes(captured: list[str]) -> None:
    """`captured` gets the name of each graph mode whose capture would begin."""

    def note(modes: Any) -> None:
        captured.extend(sorted({mode.name for mode in modes} - set(captured)))

    after_import("vllm.v1.worker.gpu_worker", _skip_worker_warm_up)
    after_import("vllm.v1.worker.gpu.model_runner", lambda module: _skip_dummy_runs(module.GPUModelRunner))
    after_import("vllm.v1.worker.gpu.cudagraph_utils", lambda module: _skip_capture(module, note))
    after_import("vllm.v1.worker.gpu_model_runner", lambda module: _skip_first_runner(module, note))
    after_import("vllm.v1.worker.encoder_cudagraph", _skip_encoder_capture)
    after_import("vllm.compilation.compiler_interface", _skip_inductor_warm_up)
    after_import("vllm.v1.spec_decode.ngram_proposer_gpu", _skip_ngram_warm_up)
    after_import("vllm.utils.jit_monitor", lambda module: replace(module, "activate", returning()))
    # vLLM collects garbage to measure GPU memory; here that is most of a start's time, and measures nothing.
    replace(gc, "collect", returning(0))


def _skip_worker_warm_up(worker_module: Any) -> None:
    replace_present(worker_module, {"kernel_warmup": returning(), "warmup_kernels": returning()})


def _skip_dummy_runs(runner: Any) -> None:
    replace(runner, "_dummy_run", returning((torch.empty(0), torch.empty(0))))
    replace_present(
        runner,
        {
            "profile_run": returning(),
            "profile_cudagraph_memory": returning(0),
            "profile_adaptive_verification": returning(),
            "_dummy_sampler_run": returning(),
            "_dummy_pooler_run": returning(),
        },
    )


def _skip_capture(graphs: Any, note: Callable[[Any], None]) -> None:
    """Only the base class's loop over batch sizes: the checks that subclasses make before it still run."""

    def capture(manager: Any, *_: Any, **__: Any) -> dict[Any, Any]:
        if isinstance(manager, graphs.ModelCudaGraphManager):
            note(manager._capture_descs)
        manager.capture_stream = torch.cuda.current_stream()
        return {}

    replace(graphs.CudaGraphManager, "capture", capture)


def _skip_first_runner(module: Any, note: Callable[[Any], None]) -> None:
    runner = module.GPUModelRunner
    _skip_dummy_runs(runner)
    replace(
        runner,
        "_capture_cudagraphs",
        lambda _, batch_descriptors, cudagraph_runtime_mode, **__: note([cudagraph_runtime_mode]),
    )
    replace(module, "graph_capture", returning(contextlib.nullcontext()))


def _skip_encoder_capture(module: Any) -> None:
    replace(module.EncoderCudaGraphManager, "capture", returning())


def _skip_ngram_warm_up(module: Any) -> None:
    replace(module.NgramProposerGPU, "_dummy_run", returning())


def _skip_inductor_warm_up(module: Any) -> None:
    module.trigger_inductor_lazy_init = returning()
