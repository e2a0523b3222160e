"""vLLM's GPU model runner on CPU tensors: its own CPU platform, with Triton's interpreter as the device."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from vllm_harness.inside.gpu.patching import replace
from vllm_harness.inside.handler import Unsupported


def simulate_device() -> None:
    """Call it before anything imports the model runner, which binds some of these names at import."""
    importlib.import_module("vllm.v1.worker.cpu.shm")  # vLLM's own stand-ins for streams, events and UVA
    _leave_the_config_as_on_a_gpu()
    _use_the_triton_kernels_of_a_gpu()
    _launch_attention_for_one_core()
    _supply_compiled_operations()


def inspect_models_in_process() -> None:
    """vLLM imports a model in a subprocess to read its interfaces, and that takes as long as a worker."""
    from vllm.model_executor.models import registry

    replace(registry, "_run_in_subprocess", lambda function: function())


def _leave_the_config_as_on_a_gpu() -> None:
    """The CPU platform would turn off async scheduling, which is among the things to test."""
    from vllm.platforms.cpu import CpuPlatform

    def choose_worker(_platform: Any, config: Any) -> None:
        config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"

    replace(CpuPlatform, "check_and_update_config", classmethod(choose_worker))


def _use_the_triton_kernels_of_a_gpu() -> None:
    """In place of the CPU build's attention library, and of its tuning for Triton's CPU compiler."""
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    def choose_backend(_platform: Any, _selected: Any, /, attn_selector_config: Any, **_: Any) -> Any:
        if attn_selector_config.use_mla:
            raise Unsupported("MLA attention needs compiled kernels, which the run stage does not have")
        return AttentionBackendEnum.TRITON_ATTN.get_path()

    replace(CpuPlatform, "get_attn_backend_cls", classmethod(choose_backend))
    replace(CpuPlatform, "register_triton_kernel_overrides", classmethod(lambda _platform: None))
    replace(torch.cuda, "get_device_capability", lambda device=None: (9, 0))


def _launch_attention_for_one_core() -> None:
    """vLLM splits a small batch 16 ways to fill a GPU's cores. The interpreter has one."""
    from vllm.v1.attention.backends import triton_attn

    replace(triton_attn, "MIN_LAUNCH_GRID_SIZE_2D", 0)


def _supply_compiled_operations() -> None:
    """Stands in for the C++ operations that the worker and block drafters call directly."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    def rms_norm(out: Any, input: Any, weight: Any, epsilon: float) -> None:
        if weight.dim() > 1:  # one row of weights for each layer
            weight = weight.view(len(weight), *[1] * (input.dim() - 2), -1)
        out.copy_(torch.nn.functional.rms_norm(input, input.shape[-1:], eps=epsilon) * weight)

    def rotary_embedding(
        positions: Any, query: Any, key: Any, head_size: int, cache: Any, neox: bool
    ) -> None:
        turned = RotaryEmbedding.forward_static(
            positions, query, key, head_size, cache.shape[-1], cache, neox
        )
        for tensor, result in zip((query, key), turned, strict=True):
            if tensor is not None:
                tensor.copy_(result)

    replace(_custom_ops, "rms_norm", rms_norm)
    replace(_custom_ops, "rotary_embedding", rotary_embedding)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
