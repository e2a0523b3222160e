"""The reference is attention as PyTorch knows it, and the allowance is neither blind nor jumpy."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given, settings

from vllm_harness.kernels.problem import alibi_slopes, make_sequences, sink_scores, softmax_scale
from vllm_harness.kernels.reference import attend, visible
from vllm_harness.kernels.tolerance import expect, worst_element
from vllm_harness.strategies.kernel.case import KernelCase, Request
from vllm_harness.strategies.kernel.strategies import kernel_cases

CASES = kernel_cases("unified")


def picture(request, **options):
    case = KernelCase("unified", (request,), **options)
    keys = torch.arange(request.length)
    seen = visible(case, request, keys[request.context :, None], keys).expand(request.query, -1)
    return " ".join("".join(".x"[cell] for cell in row) for row in seen.tolist())


@pytest.mark.parametrize(
    ("request_", "options", "rows"),
    [
        (Request(2, 2), {}, "xxx. xxxx"),
        (Request(2, 2), {"causal": False}, "xxxx xxxx"),
        (Request(2, 2, causal=False), {}, "xxxx xxxx"),
        (Request(2, 2), {"window": 1}, "..x. ...x"),
        (Request(4), {"window": 2, "causal": False}, "xx.. xxx. .xxx ..xx"),
        (Request(3, 3), {"window": 4, "chunks": 2}, "xxxx.. ..xxx. ..xxxx"),
        (Request(2, 3, pinned=1), {"window": 2}, "x.xx. x..xx"),
        (Request(4, spans=((1, 3),)), {"window": 1}, "x... .xxx .xxx .xxx"),
        (Request(4, spans=((1, 3),)), {"window": 2, "clamp_spans": True}, "x... xxxx .xxx ..xx"),
    ],
)
def test_masks(request_, options, rows):
    assert picture(request_, **options) == rows


@settings(max_examples=60)
@given(CASES)
def test_it_equals_scaled_dot_product_attention(case):
    case = dataclasses.replace(case, softcap=0.0)
    for request, sequence in zip(case.requests, make_sequences(case, "cpu"), strict=True):
        q, k, v = (part.double().transpose(0, 1) for part in vars(sequence).values())
        keys = torch.arange(request.length)
        distance = (keys[request.context :, None] - keys).abs().double()
        slopes = alibi_slopes(case, "cpu").double()[:, None, None] * (case.alibi != "none")
        bias = -slopes * (distance.sqrt() if case.alibi == "sqrt" else distance)
        bias = bias.where(visible(case, request, keys[request.context :, None], keys), -math.inf)
        if case.sinks:
            k, v = (torch.nn.functional.pad(part, (0, 0, 0, 1)) for part in (k, v))
            bias = torch.cat(
                [bias, sink_scores(case, "cpu")[:, None, None].expand(-1, request.query, 1)], dim=2
            )
        expected = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, attn_mask=bias, scale=softmax_scale(case), enable_gqa=True
        )
        torch.testing.assert_close(attend(case, request, sequence).output, expected.transpose(0, 1))


def test_a_soft_cap_saturates_so_that_huge_scores_weigh_alike():
    case = KernelCase("unified", (Request(1, 4),), softcap=50.0, scores="huge")
    (sequence,) = make_sequences(case, "cpu")
    result = attend(case, case.requests[0], sequence)
    torch.testing.assert_close(result.output[0], sequence.values.double().mean(0))
    assert result.lse.item() == pytest.approx(50 + math.log(5))


@settings(max_examples=60)
@given(CASES)
def test_zeros_and_nan_never_pass_and_the_rounded_reference_does(case):
    expected, _ = expect(case, make_sequences(case, "cpu"))
    assert worst_element(expected.values.to(getattr(torch, case.dtype)).double(), expected).share <= 1
    assert worst_element(expected.values * math.nan, expected).share > 1
    if not (case.sinks and case.scores == "negative"):  # the sinks then take all the weight
        assert worst_element(expected.values * 0, expected).share > 1


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("float16", 0.01), ("bfloat16", 0.08)])
def test_the_allowance_is_near_the_precision(dtype, error):
    case = KernelCase("unified", (Request(8, 100),), dtype=dtype)
    expected, _ = expect(case, make_sequences(case, "cpu"))
    assert worst_element(expected.values * (1 + error), expected).share > 1
