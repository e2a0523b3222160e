"""The gated delta rule, a token at a time. A state is [head, value element, key element]."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from vllm_harness.gpu.references.layouts import Layout, leading
from vllm_harness.gpu.references.norms import normed
from vllm_harness.gpu.references.registry import NoReference, reference
from vllm_harness.gpu.references.samples import Call, ints, normal, positive, zeros


def _unit(rows: Tensor) -> Tensor:
    return rows * (rows.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _log_decay(a: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
    return -log_rate.float().exp() * functional.softplus(a.float() + bias.float())


def _steps(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Iterator[Tensor]:
    """Each token's output, with `state` updated in place."""
    q, k = (item.float().repeat_interleave(len(state) // item.shape[1], 1)[..., None] for item in (q, k))
    for at, value in enumerate(v.float()[..., None]):
        state *= decay[at, :, None, None]
        state.baddbmm_((value - state @ k[at]) * beta[at, :, None, None], k[at].mT)
        yield (state @ q[at])[..., 0]


def _gates(heads: int) -> tuple[Tensor, ...]:
    return normal(5, heads), normal(5, heads), *(normal(heads, dtype=torch.float32) for _ in range(2))


def _convolution_sample() -> Call:
    batch = ints([0, 4, 5]), ints([2, 1]), ints([True, False], torch.bool)
    outputs = (
        zeros(5, 2, 128),
        zeros(5, 2, 128),
        zeros(5, 4, 128),
        *(zeros(5, 4, dtype=torch.float32) for _ in range(2)),
    )
    return Call(
        normal(5, 1024),
        normal(1024, 4),
        normal(3, 1024, 3),
        *batch,
        *_gates(4),
        *outputs,
        2,
        128,
        True,
        1.0,
        0,
    )


@reference(
    "_C::gdn_prefill_conv",
    Layout("0.36.0", follows="x conv_states cache_indices", a=leading(1), b=leading(1)),
    _convolution_sample,
)
def convolve(
    x: Tensor,
    weight: Tensor,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    num_k_heads: int,
    head_dim: int,
    output_g_exp: bool,
    beta_scale: float,
    null_block_id: int,
) -> None:
    kept = weight.shape[1] - 1
    for index, (first, end) in enumerate(itertools.pairwise(query_start_loc.tolist())):
        if end == first or (slot := int(cache_indices[index])) == null_block_id:
            continue
        history = conv_states[slot, :, :kept]
        whole = torch.cat(
            [history if has_initial_state[index] else torch.zeros_like(history), x[first:end].T], 1
        )
        history.copy_(whole[:, -kept:])
        mixed = functional.silu((whole.float().unfold(1, kept + 1, 1) * weight[:, None]).sum(2))
        heads = mixed.T.unflatten(1, (-1, head_dim))
        q[first:end], k[first:end] = _unit(heads[:, : 2 * num_k_heads]).chunk(2, 1)
        v[first:end] = heads[:, 2 * num_k_heads :]
    decay = _log_decay(a[: len(g)], A_log, dt_bias)
    g.copy_(decay.exp() if output_g_exp else decay)
    beta.copy_(b[: len(g)].float().sigmoid() * beta_scale)


def _prefill_sample() -> Call:
    q, k, v = (normal(5, heads, 128, scale=0.09) for heads in (2, 2, 4))
    state = normal(2, 4, 128, 128, dtype=torch.float32)
    given = {"initial_state": state, "output_final_state": True, "cu_seqlens": ints([0, 4, 5], torch.int64)}
    return Call(q, k, v, positive(5, 4, scale=0.6), positive(5, 4, scale=0.6), **given)


@reference(
    "flashinfer.gdn_prefill:chunk_gated_delta_rule",
    Layout(follows="initial_state output_state state_checkpoints"),
    _prefill_sample,
    ignores="output use_cp backend max_seqlen",
)
def prefill(
    returned: Tensor | tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    output_final_state: bool = False,
    state_checkpoints: Tensor | None = None,
    checkpoint_cu_starts: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    checkpoint_state_indices: Tensor | None = None,
    output_state: Tensor | None = None,
    state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
) -> None:
    """With indices the states lie in a pool, where row -1 reads as zeros and is never written."""
    output = returned[0] if output_final_state else returned
    assert isinstance(output, Tensor)
    for index, (first, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        source = index if state_indices is None else int(state_indices[index])
        target = source if output_state_indices is None else int(output_state_indices[index])
        state = (
            initial_state[source].to(torch.float32, copy=True)
            if source >= 0
            else torch.zeros(initial_state.shape[1:])
        )
        for done, row in enumerate(_steps(state, *(item[first:end] for item in (q, k, v, g, beta))), 1):
            output[first + done - 1] = row * q.shape[-1] ** -0.5
            if checkpoint_every_n_tokens and done % checkpoint_every_n_tokens == 0:
                assert state_checkpoints is not None and checkpoint_cu_starts is not None
                place = int(checkpoint_cu_starts[index]) + done // checkpoint_every_n_tokens - 1
                place = place if checkpoint_state_indices is None else int(checkpoint_state_indices[place])
                if place >= 0:
                    state_checkpoints[place] = state
        if output_final_state and target >= 0 and (end > first or state_indices is None):
            (returned[1] if output_state is None else output_state)[target] = state


def _drafts_sample() -> Call:
    batch = ints([[1, 2, 3], [4, 5, 6]]), ints([0, 3, 5]), ints([2, 1])
    state = normal(7, 4, 128, 128, dtype=torch.float32)
    return Call(
        normal(5, 1024), *_gates(4), *batch, state, normal(5, 4, 128), normal(128), zeros(5, 4, 128), 0.09
    )


@reference(
    "_C::fused_gdn_decode_post_conv_mtp",
    Layout(follows="mixed_qkv a b state output_gate"),
    _drafts_sample,
    ignores="enable_pdl",
)
def verify_drafts(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state_indices: Tensor,
    cu_seqlens: Tensor,
    num_accepted_tokens: Tensor,
    state: Tensor,
    output_gate: Tensor,
    norm_weight: Tensor,
    out: Tensor,
    scale: float,
    norm_eps: float,
    output_gate_activation: str = "silu",
) -> None:
    """It starts from the state after the last accepted token, and keeps one after each new token."""
    if output_gate_activation not in ("silu", "swish", "sigmoid"):
        raise NoReference(output_gate_activation)
    activation = torch.sigmoid if output_gate_activation == "sigmoid" else functional.silu
    heads = mixed_qkv.float().unflatten(1, (-1, state.shape[-1]))
    given = (
        *_unit(heads[:, : -len(A_log)]).chunk(2, 1),
        heads[:, -len(A_log) :],
        _log_decay(a, A_log, dt_bias).exp(),
        b.float().sigmoid(),
    )
    for index, (first, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        slots, accepted = state_indices[index].tolist(), int(num_accepted_tokens[index])
        if not 0 < accepted <= len(slots) or slots[accepted - 1] <= 0:
            out[first:end] = 0
            continue
        current = state[slots[accepted - 1]].to(torch.float32, copy=True)
        rows = _steps(current, *(item[first:end] for item in given))
        for at, slot, row in zip(range(first, end), slots, rows, strict=False):
            out[at] = normed(row * scale, norm_weight, norm_eps) * activation(output_gate[at].float())
            if slot > 0:
                state[slot] = current
