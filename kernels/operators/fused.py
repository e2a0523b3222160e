"""Fused experts: tokens sorted by expert, two products with an activation between, and the weighted sum."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from vllm_harness.kernels.adapters.target import call, find
from vllm_harness.kernels.operators.problem import FAR, Comparison, Problem, Results

_MOE = "vllm.model_executor.layers.fused_moe"


def _weights(problem: Problem, numbers: Tensor) -> Tensor:
    """With `far`, the last expert lies as far in as that of a large model does."""
    step = -(-FAR // (16 * (len(numbers) - 1))) * 16 if problem.has("far") else numbers[0].numel()
    spread = torch.empty_strided(
        numbers.shape, (step, *numbers.stride()[1:]), dtype=numbers.dtype, device="cuda"
    )
    return problem.watch("the weights", spread.copy_(numbers.cuda()))


def fused_moe(problem: Problem) -> Comparison:
    width, inner, experts, top_k = map(problem.size, ("width", "inner", "experts", "top_k"))
    rows = problem.random(problem.tokens, width)
    first = problem.random(experts, 2 * inner, width, scale=width**-0.5)
    second = problem.random(experts, width, inner, scale=inner**-0.5)
    biases = [problem.random(experts, size, scale=problem.has("bias")) for size in (2 * inner, width)]
    # With a map, every other expert is another rank's.
    local = (
        [at // 2 if at % 2 else -1 for at in range(2 * experts)]
        if problem.has("expert_map")
        else [*range(experts)]
    )
    merits = problem.random(problem.tokens, len(local), dtype=torch.float32)
    merits[: None if problem.has("crowded") else 1, -1] += 10
    routes = merits.topk(top_k).indices
    shares = problem.random(problem.tokens, top_k, dtype=torch.float32).sigmoid()
    settings: dict[str, object] = {}
    if problem.has("expert_map"):
        settings |= {"global_num_experts": len(local), "expert_map": problem.integers("expert_map", local)}
    if problem.has("bias"):
        with_biases = find("biased_moe_quant_config", f"{_MOE}.config")
        settings["quant_config"] = with_biases(*(problem.given("the biases", bias) for bias in biases))
    output = call(
        find("fused_experts", f"{_MOE}.fused_moe"),
        problem.given("hidden_states", rows),
        _weights(problem, first),
        _weights(problem, second),
        problem.given("topk_weights", shares),
        problem.given("topk_ids", routes.int()),
        **settings,
    )

    def reference(dtype: torch.dtype) -> Results:
        total = torch.zeros(rows.shape, dtype=dtype)
        for expert in range(experts):
            tokens, places = (routes == local.index(expert)).nonzero().T
            both = functional.linear(
                *(item.to(dtype) for item in (rows[tokens], first[expert], biases[0][expert]))
            )
            gated = functional.silu(both[:, :inner]) * both[:, inner:]
            result = functional.linear(gated, second[expert].to(dtype), biases[1][expert].to(dtype))
            total[tokens] += result * shares[tokens, places, None].to(dtype)
        return {"output": total}

    return Comparison({"output": output}, reference)
