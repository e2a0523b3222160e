"""The parts of start-up that run the model: profiling, warm-up and graph capture. `build` skips them."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from vllm_harness.gpu.errors import passes_on
from vllm_harness.gpu.patching import after_import, replace, returning

_NO_OUTPUT = (torch.empty(0), torch.empty(0))
_OF_A_RUNNER = {
    "_dummy_run": _NO_OUTPUT,
    "profile_cudagraph_memory": 0,
    **dict.fromkeys(
        ("profile_run", "profile_adaptive_verification", "_dummy_sampler_run", "_dummy_pooler_run")
    ),
}
# Each function, with what it returns when it is skipped. Names come and go between releases.
_PASSES: dict[tuple[str, str], dict[str, Any]] = {
    ("vllm.v1.worker.gpu_worker", ""): dict.fromkeys(
        ("kernel_warmup", "warmup_kernels", "run_kv_cache_sizing_warmup")
    ),
    ("vllm.v1.worker.gpu.model_runner", "GPUModelRunner"): _OF_A_RUNNER,
    ("vllm.v1.worker.gpu.cudagraph_utils", "CudaGraphManager"): {"capture": {}},
    ("vllm.v1.worker.gpu_model_runner", "GPUModelRunner"): _OF_A_RUNNER | {"_capture_cudagraphs": None},
    ("vllm.v1.worker.encoder_cudagraph", "EncoderCudaGraphManager"): {"capture": None},
    ("vllm.v1.spec_decode.ngram_proposer_gpu", "NgramProposerGPU"): {"_dummy_run": None},
}
Around = Callable[[], contextlib.AbstractContextManager[None]]


def handle_forward_passes(captured: list[str], around: Around | None) -> None:
    """Each runs inside `around`, or without one is skipped. `captured` gets the modes of graphs."""

    def wrapped(function: Any, skipped: Any) -> Any:
        @functools.wraps(function)
        @passes_on
        def run_pass(*args: Any, **kwargs: Any) -> Any:
            if "capture" in function.__name__:
                modes = _modes_captured(inspect.signature(function).bind(*args, **kwargs).arguments)
                captured.extend(sorted({mode.name for mode in modes} - set(captured)))
            return function(*args, **kwargs) if around else skipped

        return run_pass

    def wrap_all(owner_name: str, functions: dict[str, Any], module: Any) -> None:
        owner = getattr(module, owner_name) if owner_name else module
        for name in [name for name in functions if hasattr(owner, name)] or list(functions):
            replace(owner, name, wrapped(getattr(owner, name, None), functions[name]))

    for (module, owner), functions in _PASSES.items():
        after_import(module, functools.partial(wrap_all, owner, functions))
    if around:
        # An idle data-parallel rank computes its experts for the others, so that pass is no rehearsal.
        idling = calls_under_way("execute_dummy_batch")
        run_passes_within(lambda: contextlib.nullcontext() if idling else around())
    else:
        after_import("vllm.v1.worker.gpu.model_runner", _skip_drafters_own_graphs)
    after_import("vllm.compilation.compiler_interface", _skip_inductor_warm_up)
    after_import("vllm.utils.jit_monitor", lambda module: replace(module, "activate", returning()))


def run_passes_within(around: Around) -> None:
    """Run each pass that the target has inside `around`, and change nothing else."""

    def wrap_all(owner_name: str, names: list[str], module: Any) -> None:
        owner = getattr(module, owner_name, None) if owner_name else module
        for name in names:
            if hasattr(owner, name):
                setattr(owner, name, _within(around, getattr(owner, name)))

    for (module, owner), functions in _PASSES.items():
        after_import(module, functools.partial(wrap_all, owner, list(functions)))


def calls_under_way(*methods: str) -> list[None]:
    """Return a list that is empty except while one of these methods of vLLM's worker runs."""
    calls: list[None] = []

    @contextlib.contextmanager
    def counted() -> Iterator[None]:
        calls.append(None)
        try:
            yield
        finally:
            calls.pop()

    def wrap_all(module: Any) -> None:
        for name in filter(functools.partial(hasattr, module.Worker), methods):
            setattr(module.Worker, name, _within(counted, getattr(module.Worker, name)))

    after_import("vllm.v1.worker.gpu_worker", wrap_all)
    return calls


def _within(around: Around, function: Any) -> Any:
    @functools.wraps(function)
    @passes_on
    def run_pass(*args: Any, **kwargs: Any) -> Any:
        with around():
            return function(*args, **kwargs)

    return run_pass


def _skip_drafters_own_graphs(module: Any) -> None:
    """A speculator that captures graphs without a manager runs the model, which needs the skipped passes."""
    capture_model = module.GPUModelRunner.capture_model

    @passes_on
    def capture_without_drafter(runner: Any, *args: Any, **kwargs: Any) -> Any:
        capture = getattr(runner.speculator, "capture", None)
        if capture and "CUDAGraph" in inspect.unwrap(capture).__code__.co_names:
            runner.speculator.capture = returning()
        return capture_model(runner, *args, **kwargs)

    replace(module.GPUModelRunner, "capture_model", capture_without_drafter)


def _modes_captured(arguments: dict[str, Any]) -> list[Any]:
    if "cudagraph_runtime_mode" in arguments:  # the first runner's
        return [arguments["cudagraph_runtime_mode"]]
    manager = arguments["self"]
    manager.capture_stream = getattr(manager, "capture_stream", None) or torch.cuda.current_stream()
    is_the_targets = any(kind.__name__ == "ModelCudaGraphManager" for kind in type(manager).__mro__)
    return list(manager._capture_descs) if is_the_targets else []


def _skip_inductor_warm_up(module: Any) -> None:
    module.trigger_inductor_lazy_init = returning()
