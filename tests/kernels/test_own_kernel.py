"""The control: a kernel known to be right gives no finding. `nox -s gpu` runs this file on a GPU."""

import os

import pytest
from hypothesis import HealthCheck, given, settings

from vllm_harness.kernels.api import attention_kernel, check_kernel
from vllm_harness.kernels.paged_attention import paged_attention
from vllm_harness.strategies.kernel.case import KernelCase, Request
from vllm_harness.strategies.kernel.strategies import kernel_cases

DEVICE = os.environ.get("KERNEL_TEST_DEVICE", "cpu")
CASES = int(os.environ.get("KERNEL_TEST_CASES", "60"))
SETTINGS = settings(deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))


@settings(SETTINGS, max_examples=CASES)
@given(kernel_cases(paged_attention))
def test_small_cases(case):
    check_kernel(paged_attention, case, device=DEVICE)


@settings(SETTINGS, max_examples=CASES // 2 if DEVICE == "cuda" else 1)
@given(kernel_cases(paged_attention, production=True))
def test_production_sizes(case):
    check_kernel(paged_attention, case, device=DEVICE)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("length", [40, 2000])
def test_one_missing_key_is_noticed(dtype, length):
    @attention_kernel(supports=paged_attention.spec.supports)
    def forgetful(batch):
        batch.seq_lens.sub_(1)
        paged_attention.adapter(batch)
        batch.seq_lens.add_(1)

    requests = (Request(context=length),) * 2
    case = KernelCase(forgetful.spec.name, requests, kv_heads=2, group=8, dtype=dtype)
    check_kernel(paged_attention, case, device=DEVICE)
    with pytest.raises(AssertionError, match="where the reference has"):
        check_kernel(forgetful, case, device=DEVICE)
