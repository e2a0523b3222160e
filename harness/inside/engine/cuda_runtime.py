"""Stand-ins for the CUDA runtime: streams, events and the allocator's statistics."""

from __future__ import annotations

import collections
import contextlib
from typing import Any, Self

import torch

from vllm_harness.inside.engine.device_queries import Node
from vllm_harness.inside.engine.patching import replace, replace_present, returning


class _Event:
    cuda_event = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record = self.wait = self.synchronize = returning()
        self.query = returning(True)
        self.elapsed_time = returning(1.0)


class _Stream:
    """Nothing is ever queued on it, so there is nothing to wait for."""

    cuda_stream = stream_id = device_index = priority = 0
    device = torch.device("cuda:0")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.wait_stream = self.wait_event = self.synchronize = returning()
        self.query = returning(True)
        self.record_event = returning(_Event())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return None

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1


def simulate_cuda_runtime(node: Node) -> None:
    _stand_in_for_streams()
    _report_memory_as_free(node)
    replace(torch.cuda, "_lazy_init", returning())
    replace(torch.cuda, "graph_pool_handle", returning((0, 0)))
    replace(torch.cuda, "current_blas_handle", returning(0))
    replace(torch.cuda, "cudart", _HostMemoryRegistry)
    replace(torch.cuda, "set_device", returning())
    replace(torch.cuda, "device", returning(contextlib.nullcontext()))
    replace_present(
        torch.accelerator,
        {"set_device_index": returning(), "device_index": returning(contextlib.nullcontext())},
    )
    replace_present(
        torch._C,
        {
            "_accelerator_setAllocatorSettings": returning(),
            "_cuda_cudaCachingAllocator_set_allocator_settings": returning(),
        },
    )
    # Helpers that vLLM wraps in torch.compile would otherwise be compiled for a GPU during start-up.
    torch.compiler.set_stance("force_eager")


class _HostMemoryRegistry:
    """Pinning host memory always succeeds."""

    class _Success(int):
        value = 0

    cudaHostRegister = cudaHostUnregister = staticmethod(returning(_Success()))


def _stand_in_for_streams() -> None:
    default = _Stream()
    for owner in (torch, torch.cuda):
        replace(owner, "Stream", _Stream)
        replace(owner, "Event", _Event)
    for owner in (torch.cuda, torch.accelerator):
        replace(owner, "current_stream", returning(default))
        replace(owner, "synchronize", returning())
    replace(torch.cuda, "ExternalStream", _Stream)
    replace(torch.cuda, "default_stream", returning(default))
    replace(torch.cuda, "stream", returning(default))
    replace(torch.accelerator, "set_stream", returning())
    # vLLM wraps torch.cuda.set_stream to track the current stream, so the call beneath it is replaced.
    replace(torch.cuda, "_set_stream_by_id", returning())
    _Stream.device_type = 1  # type: ignore[attr-defined]


def _report_memory_as_free(node: Node) -> None:
    """Capacity is not simulated: weights and activations take no room."""
    for owner in (torch.cuda, torch.accelerator):
        replace_present(
            owner,
            {
                "mem_get_info": returning((node.memory, node.memory)),
                "get_memory_info": returning((node.memory, node.memory)),
                "memory_stats": returning(collections.defaultdict(int)),
                **{name: returning(0) for name in ("memory_allocated", "max_memory_allocated")},
                **{name: returning(0) for name in ("memory_reserved", "max_memory_reserved")},
                **{
                    name: returning()
                    for name in ("empty_cache", "empty_host_cache", "reset_peak_memory_stats")
                },
            },
        )
