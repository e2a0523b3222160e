"""The tensors that a kernel is called with."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_harness.kernels.indices import INDICES
from vllm_harness.kernels.memory import bits, paged_buffer, poison, token_buffer
from vllm_harness.kernels.paging import page_count, token_slots
from vllm_harness.kernels.problem import (
    CACHE_DTYPES,
    KEY_SCALE,
    OUTPUT_SCALE,
    Sequence,
    alibi_slopes,
    quantized,
    query_scale,
    sink_scores,
    softmax_scale,
    token_scales,
    value_scale,
)
from vllm_harness.strategies.kernel.case import KernelCase


class Cache(NamedTuple):
    """Keys and values are [pages, block_size, kv_heads, size], whatever their order in memory.

    A packed cache's keys have their last dimension in two: [size / x, x], where x elements are 16 bytes.
    """

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None  # [pages, block_size, kv_heads], with per-token scales
    value_scales: Tensor | None = None


def _indices(name: str) -> functools.cached_property[Tensor]:
    dtype, values = INDICES[name]
    return functools.cached_property(
        lambda batch: batch._constant(name, values(batch.case), getattr(torch, dtype))
    )


class Batch:
    """Each tensor is made when first used. A kernel writes `output`, and must change nothing else."""

    def __init__(self, case: KernelCase, sequences: list[Sequence], device: str) -> None:
        self.case = case
        self.sequences = sequences
        self.device = device
        self.dtype = getattr(torch, case.dtype)
        self.scale = softmax_scale(case)
        self.max_query_len = max(request.query for request in case.requests)
        self.max_seq_len = max(request.length for request in case.requests)
        self.tokens = sum(request.query for request in case.requests)  # without padding
        self.watched: list[tuple[str, Tensor, Tensor]] = []

    def watch(self, name: str, tensor: Tensor) -> Tensor:
        """The tensor must hold the same bits after the call as it does now."""
        self.watched.append((name, tensor, bits(tensor).clone()))
        return tensor

    def scratch(self, *shape: int) -> Tensor:
        """A float32 workspace, full of NaN."""
        return poison(torch.empty(shape, device=self.device))

    def _constant(self, name: str, values: object, dtype: torch.dtype) -> Tensor:
        return self.watch(name, torch.as_tensor(values, dtype=dtype, device=self.device))

    def rows(self, name: str, parts: list[Tensor]) -> Tensor:
        """The parts as one [tokens, heads, size] input, with the case's strides and padding."""
        _, heads, size = parts[0].shape
        rows, buffer = token_buffer(self.case, heads, size, parts[0].dtype, self.device)
        bits(rows)[: self.tokens] = torch.cat([bits(part) for part in parts])
        self.watch(name, buffer)
        return rows

    @functools.cached_property
    def query(self) -> Tensor:
        """[tokens, heads, head_size]"""
        parts = [sequence.queries for sequence in self.sequences]
        if self.case.fp8_query:
            parts = [quantized(part, query_scale(self.case), torch.float8_e4m3fn) for part in parts]
        return self.rows("query", parts)

    @functools.cached_property
    def key(self) -> Tensor:
        """[tokens, kv_heads, head_size]: the keys of the new tokens, which the cache holds too."""
        return self.rows("key", [each.keys[len(each.keys) - len(each.queries) :] for each in self.sequences])

    @functools.cached_property
    def value(self) -> Tensor:
        return self.rows(
            "value", [each.values[len(each.keys) - len(each.queries) :] for each in self.sequences]
        )

    @functools.cached_property
    def output(self) -> Tensor:
        """[tokens, heads, output_size], full of NaN. Rows of padding may be left with anything."""
        dtype = torch.float8_e4m3fn if self.case.fp8_output else self.dtype
        output, buffer = token_buffer(self.case, self.case.heads, self.case.output_size, dtype, self.device)
        poison(output)
        self.watch("the gaps in output", buffer)
        return output

    query_start = _indices("query_start")  # [requests + 1]: each one's first row, and the end of the last
    seq_lens = _indices("seq_lens")  # [requests]: context and new tokens together
    block_table = _indices("block_table")  # [requests, pages]
    slot_mapping = _indices("slot_mapping")  # [tokens]: where the new tokens are in the cache; -1 for padding
    causal_flags = _indices("causal_flags")  # [requests]
    spans = _indices("spans")  # [requests, spans, 2], filled up with (0, 0)
    pinned = _indices("pinned")  # [requests]

    @functools.cached_property
    def alibi_slopes(self) -> Tensor | None:
        return (
            self.watch("alibi_slopes", alibi_slopes(self.case, self.device))
            if self.case.alibi != "none"
            else None
        )

    @functools.cached_property
    def sinks(self) -> Tensor | None:
        return self.watch("sinks", sink_scores(self.case, self.device)) if self.case.sinks else None

    @functools.cached_property
    def q_scale(self) -> Tensor:
        """Like the other scales, one float32 by which the stored numbers are to be multiplied."""
        return self._constant("q_scale", query_scale(self.case) if self.case.fp8_query else 1, torch.float32)

    @functools.cached_property
    def k_scale(self) -> Tensor:
        return self._constant(
            "k_scale", KEY_SCALE if self.case.cache.startswith("fp8_e") else 1, torch.float32
        )

    @functools.cached_property
    def v_scale(self) -> Tensor:
        scale = value_scale(self.case) if self.case.cache.startswith("fp8_e") else 1
        return self._constant("v_scale", scale, torch.float32)

    @functools.cached_property
    def output_scale(self) -> Tensor | None:
        return self._constant("output_scale", OUTPUT_SCALE, torch.float32) if self.case.fp8_output else None

    @functools.cached_property
    def cache(self) -> Cache:
        """It holds every token of every request, new ones included."""
        memory: list[Tensor] = []

        def pages(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
            stored = self.dtype if self.case.cache == "same" else CACHE_DTYPES[self.case.cache]
            tensor, used = paged_buffer(self.case, page_count(self.case), shape, dtype or stored, self.device)
            memory.extend(used)
            return tensor

        cache = Cache(*lay_out(self.case, pages))
        if self.case.cache.endswith("per_token"):
            both = [pages(self.case.block_size, self.case.kv_heads, dtype=torch.float32) for _ in range(2)]
            cache = Cache(cache.keys, cache.values, *both)
        slots = torch.tensor([*itertools.chain(*token_slots(self.case))], device=self.device)
        kept = slots >= 0
        place = slots[kept] // self.case.block_size, slots[kept] % self.case.block_size
        for target, scales, scale, numbers in (
            (
                cache.keys,
                cache.key_scales,
                self.k_scale,
                torch.cat([each.keys for each in self.sequences])[kept],
            ),
            (
                cache.values,
                cache.value_scales,
                self.v_scale,
                torch.cat([each.values for each in self.sequences])[kept],
            ),
        ):
            if scales is not None:
                scales[place] = token_scales(numbers, target.dtype)
                scale = scales[place][..., None]
            if self.case.cache != "same":
                numbers = quantized(numbers, scale, target.dtype)
            bits(target)[place] = bits(numbers).reshape(-1, *target.shape[2:])
        for part in memory:
            self.watch("cache", part)
        return cache


def lay_out(case: KernelCase, pages: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
    """Keys and values, as views of what `pages(*shape_of_one)` gives."""
    block, heads, key_size, value_size = case.block_size, case.kv_heads, case.head_size, case.output_size
    if case.layout == "heads":
        return pages(heads, block, key_size).transpose(1, 2), pages(heads, block, value_size).transpose(1, 2)
    if case.layout == "fused":
        keys, values = (
            pages(heads, block, key_size + value_size).transpose(1, 2).split([key_size, value_size], dim=3)
        )
        return keys, values
    if case.layout == "latent":
        keys = pages(block, heads, key_size)
        return keys, keys[..., :value_size]
    if case.layout == "packed":
        values = pages(heads, value_size, block).permute(0, 3, 1, 2)
        x = 16 // values.element_size()
        return pages(heads, key_size // x, block, x).permute(0, 3, 1, 2, 4), values
    return pages(block, heads, key_size), pages(block, heads, value_size)
