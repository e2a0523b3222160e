"""Mamba 2's scan. A state is [head, element of the head, element of the state]."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from vllm_harness.kernels.adapters.target import call, find
from vllm_harness.kernels.operators.problem import Comparison, Problem, Results, States, decay_of

_OPS = "vllm.model_executor.layers.mamba.ops"


class _Layer:
    def __init__(self, problem: Problem) -> None:
        groups, self._group, size, depth = map(problem.size, ("groups", "group", "head_size", "state_size"))
        heads, tokens = groups * self._group, problem.tokens
        # The steps are short enough that a state is still felt a chunk later.
        self._rows = {
            "x": problem.random(tokens, heads, size, scale=4),
            "dt": problem.random(tokens, heads),
            "B": problem.random(tokens, groups, depth),
            "C": problem.random(tokens, groups, depth, scale=depth**-0.5),
        }
        self._weights = {
            "A": -problem.random(heads, scale=0.5, dtype=torch.float32).exp() / 8,
            "D": problem.random(heads, scale=0.25),
            "dt_bias": problem.random(heads, scale=0.5) - 3,
        }
        self.states = States(problem, heads, size, depth, each=problem.size("drafts") + 1)
        self.output = problem.blank(tokens + problem.padding, heads, size)
        self.arguments = {name: problem.rows(name, item) for name, item in self._rows.items()}
        self.arguments |= {name: problem.given(name, item) for name, item in self._weights.items()}

    def reference(self, dtype: torch.dtype) -> Results:
        x, dt, into, out_of, rate, skip, bias = (
            item.to(dtype) for item in (self._rows | self._weights).values()
        )
        into, out_of = (item.repeat_interleave(self._group, 1)[:, :, None] for item in (into, out_of))
        steps = functional.softplus(dt + bias)
        decays, pushes = decay_of(steps * rate), (steps[..., None] * x)[..., None]

        def step(state: Tensor, at: int) -> tuple[Tensor, Tensor]:
            state = (state * decays[at] + pushes[at] * into[at]).to(dtype)
            return state, (state * out_of[at]).sum(2) + skip[:, None] * x[at]

        return self.states.scanned(step, dtype)


def mamba_prefill(problem: Problem) -> Comparison:
    layer, chunk = _Layer(problem), problem.size("chunk")
    states = layer.states
    # A chunk holds one request's tokens, and ends on a multiple of the size in that request.
    chunks = [
        (token, number)
        for number, rows, tokens in problem.requests()
        for at, token in enumerate(tokens)
        if not at or (rows.context + at) % chunk == 0
    ]
    owners = [number for _, number in chunks]
    lasts = [at for at, number in enumerate(owners) if owners[at + 1 : at + 2] != [number]]
    resumes, slots = any(rows.context for rows in problem.case.requests), states.table()[:, 0]
    final = call(
        find("mamba_chunk_scan_combined_varlen", f"{_OPS}.ssd_combined"),
        **layer.arguments,
        chunk_size=chunk,
        cu_seqlens=problem.query_start(),
        cu_chunk_seqlens=problem.integers(
            "cu_chunk_seqlens", [*(token for token, _ in chunks), problem.tokens]
        ),
        last_chunk_indices=problem.integers("last_chunk_indices", lasts),
        seq_idx=problem.integers("seq_idx", owners),
        out=layer.output,
        initial_states=problem.given("initial_states", states.initial()) if resumes else None,
        dt_softplus=True,
        state_dtype=states.pool.dtype,
        **(
            {"final_states_out": states.pool, "final_state_indices": slots} if problem.has("in_place") else {}
        ),
    )
    if not problem.has("in_place"):
        states.pool[slots] = final
    return Comparison({"output": layer.output, "state": states.in_use}, layer.reference)


def mamba_update(problem: Problem) -> Comparison:
    layer = _Layer(problem)
    given, table, (_, size, depth) = layer.arguments, layer.states.table(), layer.states.pool.shape[1:]
    spread = {
        name: given[name][..., None].expand(*given[name].shape, size) for name in ("dt", "A", "D", "dt_bias")
    }
    spread["A"] = spread["A"][..., None].expand(-1, -1, depth)
    call(
        find("selective_state_update", f"{_OPS}.mamba_ssm"),
        layer.states.pool,
        **given | spread,
        dt_softplus=True,
        state_batch_indices=table,
        dst_state_batch_indices=table,
        out=layer.output,
        num_accepted_tokens=layer.states.accepted(),
        cu_seqlens=problem.query_start() if problem.size("drafts") else None,
    )
    return Comparison(
        {"output": layer.output[: problem.tokens], "state": layer.states.in_use}, layer.reference
    )
