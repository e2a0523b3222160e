"""Drivers that call one of vLLM's kernels, and raise if its result is wrong."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
from torch import Tensor

from vllm_harness.kernels.batch import Batch
from vllm_harness.kernels.memory import bits
from vllm_harness.kernels.problem import OUTPUT_SCALE, make_sequences
from vllm_harness.kernels.reference import attend
from vllm_harness.strategies.kernel.case import KernelCase


def _batch(case: KernelCase) -> Batch:
    device = sys.argv[1] if len(sys.argv) > 1 else "cuda"
    return Batch(case, make_sequences(case, device), device)


def check_attention(case: KernelCase, allowed: float, kernel: Callable[[Batch], Tensor | None]) -> None:
    batch = _batch(case)
    lse = kernel(batch)
    pairs = zip(case.requests, batch.sequences, strict=True)
    expected = [attend(case, request, sequence) for request, sequence in pairs if request.query]
    output, exact = batch.output[: batch.tokens].double(), torch.cat([each.output for each in expected])
    if case.fp8_output:
        output, exact = output * OUTPUT_SCALE, exact.clamp(-448 * OUTPUT_SCALE, 448 * OUTPUT_SCALE)
    torch.testing.assert_close(output, exact, rtol=allowed, atol=allowed)
    if lse is not None:
        exact = torch.cat([each.lse for each in expected])
        torch.testing.assert_close(lse[: batch.tokens].double(), exact, rtol=allowed, atol=allowed)
    print("The kernel agrees with the reference.")


def check_cache_write(case: KernelCase, kernel: Callable[[Batch], None]) -> None:
    batch = _batch(case)
    expected = bits(batch.cache.keys).clone(), bits(batch.cache.values).clone()
    kernel(batch)
    torch.testing.assert_close((bits(batch.cache.keys), bits(batch.cache.values)), expected)
    print("The kernel agrees with the reference.")
