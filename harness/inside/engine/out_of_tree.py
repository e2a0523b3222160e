"""Simulated out-of-tree platforms: CUDA-like devices that bring their own attention backend."""

from __future__ import annotations

from typing import Any

from vllm.platforms.cuda import CudaPlatform
from vllm.platforms.interface import PlatformEnum

_PARTS = f"{__package__}.out_of_tree_parts"


class PlainPlatform(CudaPlatform):  # type: ignore[misc]
    """Declares nothing beyond a backend, and so stands for a plugin that vLLM's own checks must protect."""

    _enum = PlatformEnum.OOT
    backend = "PlainBackend"

    def is_cuda_alike(self) -> bool:
        return True

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any
    ) -> str:
        if attn_selector_config.use_mla:
            raise ValueError("This platform has no backend for MLA.")
        return f"{_PARTS}.{cls.backend}"


class ContextParallelPlatform(PlainPlatform):
    """Declares prefill context parallelism for GQA models, in its backend and its runner."""

    backend = "ContextParallelBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{_PARTS}.ContextParallelWorker"
        super().check_and_update_config(vllm_config)
