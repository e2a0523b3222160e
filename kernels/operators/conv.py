"""The causal convolution before a Mamba or gated delta layer. Its state is the last few inputs."""

from __future__ import annotations

import torch
from torch.nn import functional

from vllm_harness.kernels.adapters.target import call, find
from vllm_harness.kernels.operators.problem import Comparison, Problem, Results, States

_MODULE = "vllm.model_executor.layers.mamba.ops.causal_conv1d"


class _Layer:
    def __init__(self, problem: Problem) -> None:
        self._problem, width, self._taps = problem, problem.size("width"), problem.size("taps")
        self.rows = problem.random(problem.tokens, width)
        self._weight = problem.random(width, self._taps, scale=self._taps**-0.5)
        self._bias = problem.random(width, scale=problem.has("bias"))
        self.states = States(problem, self._taps - 1 + problem.size("drafts"), width)
        self.arguments = {
            "weight": problem.given("weight", self._weight),
            "bias": problem.given("bias", self._bias) if problem.has("bias") else None,
            "activation": None if problem.has("linear") else "silu",
        }

    def reference(self, dtype: torch.dtype) -> Results:
        """With drafts the state is longer, and what was accepted says where in it the history starts."""
        after, outputs, kept = self.states.before.to(dtype, copy=True), [], self._taps - 1
        for number, rows, tokens in self._problem.requests():
            state = after[self.states.slots[number][0]]
            history = state[rows.accepted - 1 :][:kept].nan_to_num(0)
            whole = torch.cat([history, self.rows[tokens].to(dtype)])
            outputs.append((whole.unfold(0, self._taps, 1) * self._weight).sum(2) + self._bias)
            remembered = whole[1:] if self._problem.size("drafts") else whole[-kept:]
            state[: len(remembered)] = remembered
        output = torch.cat(outputs)
        return {"output": output if self._problem.has("linear") else functional.silu(output), "state": after}


def conv_prefill(problem: Problem) -> Comparison:
    layer = _Layer(problem)
    resumes = torch.tensor([rows.context > 0 for rows in problem.case.requests])
    output = call(
        find("causal_conv1d_fn", _MODULE),
        problem.rows("x", layer.rows).T,
        conv_states=layer.states.pool.mT,
        query_start_loc=problem.query_start(),
        cache_indices=layer.states.table()[:, 0],
        has_initial_state=problem.given("has_initial_state", resumes),
        **layer.arguments,
    )
    return Comparison({"output": output.T, "state": layer.states.in_use}, layer.reference)


def conv_update(problem: Problem) -> Comparison:
    layer, drafts = _Layer(problem), problem.size("drafts")
    verifying = {
        "num_accepted_tokens": layer.states.accepted(),
        "query_start_loc": problem.query_start(),
        "max_query_len": drafts + 1,
    }
    output = call(
        find("causal_conv1d_update", _MODULE),
        problem.rows("x", layer.rows, changes=True),
        layer.states.pool.mT,
        conv_state_indices=layer.states.table()[:, 0],
        **layer.arguments,
        **(verifying if drafts else {}),
    )
    return Comparison({"output": output[: problem.tokens], "state": layer.states.in_use}, layer.reference)
