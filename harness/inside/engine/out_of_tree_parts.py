"""The backends and the worker of the simulated out-of-tree platforms."""

from __future__ import annotations

import functools
from typing import Any

from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu_worker import Worker


class PlainBackend(TritonAttentionBackend):  # type: ignore[misc]
    pass


class _ContextParallelAttention(TritonAttentionImpl):  # type: ignore[misc]
    supports_pcp = True


class ContextParallelBackend(PlainBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return _ContextParallelAttention


@functools.cache
def _context_parallel_runner() -> type:
    from vllm.v1.worker.gpu.pcp_manager import PCPManager

    class GqaManager(PCPManager):  # type: ignore[misc]
        @staticmethod
        def validate_config(*_: Any, **__: Any) -> None:
            """The platform's own limits would go here; it has none."""

    class Runner(model_runner.GPUModelRunner):  # type: ignore[misc]
        pcp_manager_cls = GqaManager

    return Runner


class ContextParallelWorker(Worker):  # type: ignore[misc]
    def init_device(self) -> None:
        # The worker looks its runner up by this name, in every release.
        stock, model_runner.GPUModelRunner = model_runner.GPUModelRunner, _context_parallel_runner()
        try:
            super().init_device()
        finally:
            model_runner.GPUModelRunner = stock
