"""The gated delta rule. A state is [head, element of a value, element of a key]."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from vllm_harness.kernels.adapters.target import call, find
from vllm_harness.kernels.operators.problem import Comparison, Problem, Results, States, decay_of

_OPS = "vllm.third_party.flash_linear_attention.ops"


class _Layer:
    def __init__(self, problem: Problem) -> None:
        groups, self._group, size, depth = map(problem.size, ("groups", "group", "head_size", "state_size"))
        heads, tokens, self.scale = groups * self._group, problem.tokens, 0.8 * depth**-0.5
        shapes = {
            "q": (groups, depth),
            "k": (groups, depth),
            "v": (heads, size),
            "a": (heads,),
            "b": (heads,),
        }
        self.rows = {name: problem.random(tokens, *shape) for name, shape in shapes.items()}
        # The decay is slow enough that a state is still felt a chunk later.
        self.weights = {
            "A_log": problem.random(heads, scale=0.5, dtype=torch.float32) - 2,
            "dt_bias": problem.random(heads, scale=0.5) - 3,
        }
        self.states = States(problem, heads, size, depth, each=problem.size("drafts") + 1)

    def prepared(self, dtype: torch.dtype) -> list[Tensor]:
        """Unit queries and keys, values, the logarithm of the decay, and the strength of each write."""
        q, k, v, a, b, log_rate, bias = (item.to(dtype) for item in (self.rows | self.weights).values())
        q, k = (item * (item.square().sum(2, keepdim=True) + 1e-6).rsqrt() for item in (q, k))
        return [q, k, v, -log_rate.exp() * functional.softplus(a + bias), b.sigmoid()]

    def reference(self, dtype: torch.dtype, prepared: list[Tensor] | None = None) -> Results:
        q, k, v, decay, beta = (item.to(dtype) for item in prepared or self.prepared(dtype))
        q, k = (item.repeat_interleave(self._group, 1)[:, :, None] for item in (q, k))

        def step(state: Tensor, at: int) -> tuple[Tensor, Tensor]:
            state = (state * decay_of(decay[at])).to(dtype)
            state = state + ((v[at] - (state * k[at]).sum(2)) * beta[at, :, None])[..., None] * k[at]
            return state, (state * q[at]).sum(2) * self.scale

        return self.states.scanned(step, dtype)


def delta_prefill(problem: Problem) -> Comparison:
    layer = _Layer(problem)
    prepared = layer.prepared(torch.float32)
    prepared[:3] = [item.to(problem.dtype) for item in prepared[:3]]
    names = ("q", "k", "v", "g", "beta")
    output, final = call(
        find("chunk_gated_delta_rule", f"{_OPS}.chunk"),
        **{name: problem.given(name, item[None]) for name, item in zip(names, prepared, strict=True)},
        scale=layer.scale,
        initial_state=problem.given("initial_state", layer.states.initial()),
        output_final_state=True,
        cu_seqlens=problem.query_start(),
    )
    layer.states.pool[layer.states.table()[:, 0]] = final.to(layer.states.pool.dtype)
    return Comparison(
        {"output": output[0], "state": layer.states.in_use}, lambda dtype: layer.reference(dtype, prepared)
    )


def delta_update(problem: Problem) -> Comparison:
    layer = _Layer(problem)
    rows, table = {name: problem.rows(name, item) for name, item in layer.rows.items()}, layer.states.table()
    output, _ = call(
        find("fused_sigmoid_gating_delta_rule_update", f"{_OPS}.fused_sigmoid_gating"),
        **rows | {name: rows[name][None] for name in "qkv"},
        **{name: problem.given(name, item) for name, item in layer.weights.items()},
        scale=layer.scale,
        initial_state=layer.states.pool,
        cu_seqlens=problem.query_start(),
        ssm_state_indices=table if problem.size("drafts") else table[:, 0],
        num_accepted_tokens=layer.states.accepted(),
        use_qk_l2norm_in_kernel=True,
    )
    return Comparison({"output": output[0, : problem.tokens], "state": layer.states.in_use}, layer.reference)


def delta_decode(problem: Problem) -> Comparison:
    layer = _Layer(problem)
    output = problem.blank(problem.tokens + problem.padding, 1, *layer.rows["v"].shape[1:])
    call(
        find("fused_recurrent_gated_delta_rule_packed_decode", f"{_OPS}.fused_recurrent"),
        mixed_qkv=problem.rows("mixed_qkv", torch.cat([layer.rows[name].flatten(1) for name in "qkv"], 1)),
        **{name: problem.rows(name, layer.rows[name]) for name in "ab"},
        **{name: problem.given(name, item) for name, item in layer.weights.items()},
        scale=layer.scale,
        initial_state=layer.states.pool,
        out=output,
        ssm_state_indices=layer.states.table()[:, 0],
        use_qk_l2norm_in_kernel=True,
    )
    return Comparison({"output": output[: problem.tokens, 0], "state": layer.states.in_use}, layer.reference)
