"""torch's operators are computed on the host, whose own limits must never look like a fault of vLLM."""

import pytest
import torch

from vllm_harness.gpu.device import DEVICE
from vllm_harness.gpu.references import passing_on_to_cpu

aten = torch.ops.aten


def test_a_softmax_that_widens_is_computed():
    scores = torch.randn(2, 5).half()
    result = passing_on_to_cpu(aten._log_softmax.default, (scores, -1, True), {})
    assert torch.equal(result, scores.float().log_softmax(-1))


def test_what_only_the_host_refuses_is_left_uncomputed(monkeypatch):
    monkeypatch.setattr(DEVICE, "not_computed", set())
    passing_on_to_cpu(aten.floor_divide.default, (torch.tensor([1]), torch.tensor([0])), {})
    assert DEVICE.not_computed == {"aten::floor_divide"}


def test_an_index_that_a_kernel_would_assert_on_is_an_error():
    with pytest.raises(RuntimeError, match="out of bounds"):
        passing_on_to_cpu(aten.gather.default, (torch.zeros(2), 0, torch.tensor([2])), {})
