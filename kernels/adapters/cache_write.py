"""Writing new keys and values into the paged cache."""

from __future__ import annotations

import torch
from torch import Tensor

from vllm_harness.kernels.adapters.prefill import packed_cache
from vllm_harness.kernels.adapters.target import call, find
from vllm_harness.kernels.batch import Batch
from vllm_harness.kernels.memory import bits


def erase_new_tokens(batch: Batch) -> None:
    """A right write then puts back exactly the bits that the batch is watching."""
    slots = batch.slot_mapping[: batch.tokens]
    for half in (batch.cache.keys, batch.cache.values):
        bits(half)[slots // batch.case.block_size, slots % batch.case.block_size] = -1


def _nudged(batch: Batch, name: str, exact: Tensor) -> Tensor:
    """Numbers a little to either side of ones that fp8 holds: only rounding to nearest finds those."""
    exact = exact[: batch.tokens]
    sides = torch.arange(exact.shape[2], device=batch.device) % 3 - 1
    return batch.rows(name, [(exact * (1 + sides / 64)).to(batch.dtype)])


def cache_write(batch: Batch) -> None:
    case = batch.case
    key, value = batch.key, batch.value
    if case.cache != "same":
        key, value = _nudged(batch, "key", key), _nudged(batch, "value", value)
    key_cache, value_cache = (
        packed_cache(batch) if case.layout == "packed" else (batch.cache.keys, batch.cache.values)
    )
    erase_new_tokens(batch)
    call(
        find("triton_reshape_and_cache_flash", "vllm.v1.attention.ops.triton_reshape_and_cache_flash"),
        key=key,
        value=value,
        key_cache=key_cache,
        value_cache=value_cache,
        slot_mapping=batch.slot_mapping,
        kv_cache_dtype="auto" if case.cache == "same" else "fp8",
        k_scale=batch.k_scale,
        v_scale=batch.v_scale,
    )
