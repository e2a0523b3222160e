"""Poisons the cache blocks that the scheduler has let go, so that a step which still reads one goes wrong."""

from __future__ import annotations

from typing import Any

import torch

from vllm_harness.gpu.errors import passes_on
from vllm_harness.gpu.tensors import on_host

# Finite in every format, as what another request leaves in a block is. Kernels may multiply that by zero.
_POISON_BYTE = 0x42


def poison_freed_blocks(core: Any) -> None:
    """From now on, before each step. By then the steps before it have run, since streams run in order."""
    scheduler, schedule = core.scheduler, core.scheduler.schedule
    if not scheduler.kv_cache_config.kv_cache_groups or scheduler.connector:  # which reads in its own time
        return
    blocks, written = scheduler.kv_cache_manager.block_pool.blocks, set[int]()

    @passes_on
    def schedule_and_watch(*args: Any, **kwargs: Any) -> Any:
        step = schedule(*args, **kwargs)
        needed = {block.block_id for block in blocks if block.ref_cnt > 0 or block.block_hash is not None}
        needed |= {source for source, _ in getattr(step, "kv_cache_block_copies", None) or ()}
        if freed := sorted(written - needed - {0}):  # the first is the null block
            core.model_executor.collective_rpc(_fill, args=(freed, len(blocks)))
        written.clear()
        written.update(needed)
        return step

    scheduler.schedule = schedule_and_watch


def _fill(worker: Any, freed: list[int], count: int) -> None:
    """Layers of different kinds lie over one another, but a block is the same bytes in each."""
    held = [
        layer.kv_cache
        for layer in worker.vllm_config.compilation_config.static_forward_context.values()
        if hasattr(layer, "kv_cache")
    ]
    caches = [cache for item in held for cache in (item if isinstance(item, list | tuple) else [item])]
    for cache in caches:
        # A kernel may split each block into several.
        if torch.is_tensor(cache) and cache.is_cuda and cache.numel() and len(cache) % count == 0:
            poison = torch.full((cache.itemsize,), _POISON_BYTE, dtype=torch.uint8).view(cache.dtype)
            for block in freed:
                on_host(cache).unflatten(0, (count, -1))[block].copy_(poison)
