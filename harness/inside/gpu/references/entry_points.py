"""Kernels that a library would build with nvcc get their reference where Python calls them."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from vllm_harness.inside.gpu.device import DEVICE
from vllm_harness.inside.gpu.patching import after_import
from vllm_harness.inside.gpu.references import compute
from vllm_harness.inside.gpu.tensors import on_host

# A release that lacks one of these leaves whatever it has in its place uncomputed, and says so.
_ENTRY_POINTS = {
    "flashinfer": "cute_dsl_fused_moe_bf16",
    "flashinfer.fused_moe": "cutlass_fused_moe",
    "flashinfer.gdn_prefill": "chunk_gated_delta_rule",
    "flashinfer.norm": "gemma_rmsnorm gemma_fused_add_rmsnorm",
    "vllm.vllm_flash_attn.cute.interface": "_flash_attn_fwd",
    "vllm.model_executor.kernels.linear.cute_dsl.ll_bf16": "ll_bf16_gemm",
    "vllm.model_executor.kernels.linear.cute_dsl.ll_fp32w": "LLFp32WGemm.__call__",
    "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90": (
        "Sm90BF16x3RouterGemmKernel.__call__"
    ),
}


def compute_at_entry_points() -> None:
    for module, names in _ENTRY_POINTS.items():
        for name in names.split():
            after_import(module, functools.partial(_wrap, name))


def _wrap(path: str, module: Any) -> None:
    name, _, method = path.partition(".")
    owner = getattr(module, name, None) if method else module
    if owner is None or (function := getattr(owner, method or name, None)) is None:
        return
    signature, label = inspect.signature(function), f"{module.__name__.partition('.')[0]} {name}"

    @functools.wraps(function)
    def passing_on_call(*args: Any, **kwargs: Any) -> Any:
        from torch.utils._python_dispatch import _disable_current_modes

        with DEVICE.answered_by_reference():
            result = function(*args, **kwargs)
        if DEVICE.values:
            with _disable_current_modes():
                given = {
                    key: on_host(item) for key, item in signature.bind(*args, **kwargs).arguments.items()
                }
                given.pop("self", None)
                DEVICE.do(functools.partial(compute, label, given, on_host(result)))
        return result

    setattr(owner, method or name, passing_on_call)
