"""The platform that vLLM's kernel launchers see. They size their tiles by it."""

from __future__ import annotations

from vllm_harness.gpu.patching import after_import, replace, returning
from vllm_harness.inside.engine.simulation import inspect_models_in_process
from vllm_harness.inside.handler import Handler
from vllm_harness.inside.vllm_on_gpu import install_in_worker
from vllm_harness.strategies.engine.case import DEFAULT_GPUS
from vllm_harness.strategies.gpus import DEFAULT_GPU, GPUS


def kernel_handler(setup: dict[str, str]) -> Handler:
    if setup["device"] == "cpu":
        simulate_gpu()
    from vllm_harness.inside.kernels.handler import KernelHandler  # only now, since it imports torch

    return KernelHandler(setup)


def compiled_handler(setup: dict[str, str]) -> Handler:
    _plug_in(launches=True)
    from vllm_harness.inside.kernels.compiled import CompiledHandler  # likewise

    return CompiledHandler(setup)


def simulate_gpu() -> None:
    """vLLM's own CUDA platform then answers as on the default GPU, while tensors stay on the CPU."""
    _plug_in(launches=False)
    import torch

    # Some launchers ask about the device of a tensor, which here is the CPU.
    replace(torch.cuda, "get_device_capability", returning(GPUS[DEFAULT_GPU].capability))
    after_import(
        "vllm.utils.platform_utils",
        lambda utilities: replace(utilities, "is_pin_memory_available", returning(False)),
    )


def _plug_in(*, launches: bool) -> None:
    install_in_worker(GPUS[DEFAULT_GPU], count=DEFAULT_GPUS, runs_triton=launches)
    after_import("vllm.model_executor.models.registry", inspect_models_in_process)
