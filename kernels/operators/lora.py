"""LoRA's two products, in which each token has its own adapter or none."""

from __future__ import annotations

import torch
from torch import Tensor

from vllm_harness.kernels.adapters.target import call, find
from vllm_harness.kernels.operators.problem import FAR, Comparison, Problem, Results

_OPS = "vllm.lora.ops.triton_ops"
_WIDE = 1 << 15  # so that the rows before a far one are few
_SCALING = 0.75


def _width(problem: Problem) -> int:
    return (
        max(problem.size("width"), _WIDE // problem.size("slices"))
        if problem.has("far")
        else problem.size("width")
    )


def _adapters(problem: Problem) -> Tensor:
    return torch.tensor([rows.adapter - 1 for _, rows, tokens in problem.requests() for _ in tokens])


def _metadata(problem: Problem, lead: int) -> tuple[Tensor, ...]:
    """The batch begins with `lead` tokens that have no adapter."""
    for name in ("_LORA_A_PTR_DICT", "_LORA_B_PTR_DICT"):  # by address, since a server's weights never move
        find(name, f"{_OPS}.utils").clear()
    mapping = torch.cat([torch.full((lead,), -1), _adapters(problem)]).int().cuda()
    metadata = find("LoRAKernelMeta", _OPS).make(problem.size("adapters"), len(mapping), "cuda")
    metadata.prepare_tensors(mapping)
    return tuple(
        call(metadata.meta_args, len(mapping), specialize_active_lora=problem.has("counted_adapters"))
    )


def _products(problem: Problem, rows: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """In float32 and rounded once, since the CPU takes seconds over a wide product in half precision."""
    wide = torch.promote_types(dtype, torch.float32)
    result = torch.zeros(len(rows), weights.shape[2], dtype=wide)
    for adapter, weight in enumerate(weights):
        own = _adapters(problem) == adapter
        result[own] = rows[own].to(wide) @ weight[0].to(wide).T
    return result.to(dtype)


def lora_shrink(problem: Problem) -> Comparison:
    width, rank, slices = (
        _WIDE if problem.has("far") else problem.size("width"),
        problem.size("rank"),
        problem.size("slices"),
    )
    lead = FAR // width if problem.has("far") else 0
    rows = problem.random(problem.tokens, width)
    weights = [
        problem.random(problem.size("adapters"), 1, rank, width, scale=width**-0.5) for _ in range(slices)
    ]
    inputs = torch.empty(lead + problem.tokens, width, dtype=problem.dtype, device="cuda")
    problem.watch("inputs", inputs[lead:].copy_(rows.cuda()))
    output = torch.zeros(slices, len(inputs), rank, device="cuda")
    given = [problem.given("the weights", weight) for weight in weights]
    call(
        find("_lora_shrink", f"{_OPS}.lora_shrink_op"),
        inputs,
        given,
        output,
        *_metadata(problem, lead),
        _SCALING,
    )

    def reference(dtype: torch.dtype) -> Results:
        return {"output": _SCALING * torch.stack([_products(problem, rows, item, dtype) for item in weights])}

    return Comparison({"output": output[:, lead:]}, reference)


def lora_expand(problem: Problem) -> Comparison:
    rank, slices, offset = problem.size("rank"), problem.size("slices"), 24 * problem.has("offset")
    widths = [_width(problem) + 40 * at * problem.has("unequal_slices") for at in range(slices)]
    total = offset + sum(widths)
    lead = -(-FAR // total) if problem.has("far") else 0
    rows, before = problem.random(slices, problem.tokens, rank).float(), problem.random(problem.tokens, total)
    weights = [problem.random(problem.size("adapters"), 1, width, rank, scale=rank**-0.5) for width in widths]
    inputs = torch.zeros(slices, lead + problem.tokens, rank, device="cuda")
    problem.watch("inputs", inputs[:, lead:].copy_(rows.cuda()))
    output = torch.empty(lead + problem.tokens, total, dtype=problem.dtype, device="cuda")
    output[lead:] = before.cuda()
    given = [problem.given("the weights", weight) for weight in weights]
    expand = find("_lora_expand", f"{_OPS}.lora_expand_op")
    call(
        expand,
        inputs,
        given,
        output,
        *_metadata(problem, lead),
        offset_start=offset,
        add_inputs=problem.has("adds"),
    )

    def reference(dtype: torch.dtype) -> Results:
        after = before.to(dtype, copy=True)
        if not problem.has("adds"):
            after[_adapters(problem) >= 0, offset:] = 0
        after[:, offset:] += torch.cat(
            [_products(problem, *pair, dtype) for pair in zip(rows, weights, strict=True)], 1
        )
        return {"output": after}

    return Comparison({"output": output[lead:]}, reference)
