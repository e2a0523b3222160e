"""Runs an operator on a case, and says what is wrong with the result."""

from __future__ import annotations

import pkgutil

import torch
from torch import Tensor

from vllm_harness.kernels.examination import summary, writes
from vllm_harness.kernels.memory import bits
from vllm_harness.kernels.operators.problem import Comparison, Problem
from vllm_harness.kernels.sketches import sketch
from vllm_harness.kernels.tolerance import FLOOR_MULTIPLE, PYTORCH_MULTIPLE, Expected, Worst, worst_element
from vllm_harness.records.facts.kernel import KernelFacts
from vllm_harness.strategies.operator.case import OperatorCase


def examine_operator(case: OperatorCase) -> KernelFacts:
    """Raises what the operator raises. Each is a function in the module that its first word names."""
    problem = Problem(case)
    comparison: Comparison = pkgutil.resolve_name(
        f"{__package__}.{case.kernel.partition('_')[0]}:{case.kernel}"
    )(problem)
    actual = {name: tensor.cpu() for name, tensor in comparison.actual.items()}
    changed = [
        name for name, tensor, before in problem.watched if not torch.equal(bits(tensor).cpu(), before)
    ]
    exact, plain = comparison.reference(torch.float64), comparison.reference(problem.dtype)
    worsts = {name: _worst(actual[name], exact[name], plain[name], problem.dtype) for name in actual}
    name, worst = max(worsts.items(), key=lambda item: item[1].share)
    if worst.share <= 1:
        facts = summary(worst, writes(changed))
        facts["outputs"] = [sketch(f"the {name}", tensor, problem.dtype) for name, tensor in actual.items()]
        return facts
    place = [int(part) for part in torch.unravel_index(torch.tensor(worst.index[0]), exact[name].shape)]
    numbers = f"{worst.actual:.6g} where the reference has {worst.expected:.6g} ± {worst.allowance:.2g}"
    return summary(worst, {"reference": f"the {name} is {numbers}, at {place}"})


def _worst(actual: Tensor, exact: Tensor, plain: Tensor, dtype: torch.dtype) -> Worst:
    """One allowance for a whole result, whose elements are all of one scale and may cancel by chance."""
    floor = torch.finfo(dtype).eps / 2 * exact.abs().max()
    allowance = PYTORCH_MULTIPLE * (plain - exact).abs().max() + FLOOR_MULTIPLE * floor
    return worst_element(
        actual.double().flatten(), Expected(exact.flatten(), allowance.expand(exact.numel()))
    )
