"""Builds the tensors of a sampler case, and reports what vLLM's kernels made of them."""

from __future__ import annotations

import random

import torch

from vllm_harness.inside.speculative.sampler_kernels import SamplerKernels
from vllm_harness.records.facts.speculative import DistributionFacts, VerifiedRow, VerifyFacts
from vllm_harness.strategies.speculative.sampler_cases import (
    DistributionCase,
    DraftKind,
    SamplerCase,
    VerifyCase,
    next_token_odds,
)

_BATCH = 256
_FIRST_POSITION = 5


def _edge_tokens(vocab: int, count: int, chance: random.Random) -> list[int]:
    """Up to `count` tokens, in order, from the ends of the vocabulary and of the kernels' blocks."""
    edges = {0, 1, 2, vocab - 2, vocab - 1} | {(1 << bits) - side for bits in (10, 13) for side in (0, 1)}
    inside = sorted(token for token in edges if 0 <= token < vocab)
    return sorted(chance.sample(inside, min(count, len(inside))))


def _kernels(case: SamplerCase, temperatures: list[float], steps: int, dtype: torch.dtype) -> SamplerKernels:
    seeds = torch.randint(-(1 << 62), 1 << 62, (len(temperatures),))
    draft_dtype = dtype if case.probabilistic else None
    return SamplerKernels(
        case.mode, temperatures, seeds, steps=steps, vocab=case.vocab, draft_dtype=draft_dtype
    )


def _target_row(case: VerifyCase, chance: random.Random) -> torch.Tensor:
    logits = torch.randn(case.vocab)
    if case.regime in ("masked", "certain"):
        live = _edge_tokens(case.vocab, 3 if case.regime == "masked" else 1, chance)
        logits = torch.full_like(logits, -torch.inf).index_copy(0, torch.tensor(live), logits[live])
    else:
        logits[_edge_tokens(case.vocab, 3 if case.regime == "ties" else 1, chance)] = logits.max() + 1
    return logits.to(getattr(torch, case.dtype))


def _draft_token(kind: DraftKind, logits: torch.Tensor, chance: random.Random) -> int:
    """A token of that kind, or any token if the row has none."""
    best = logits == logits.max()
    fitting = {
        "best": best & (best.cumsum(0) == 1),
        "tied": best & (best.cumsum(0) > 1),
        "other": ~best & logits.isfinite(),
        "impossible": ~logits.isfinite(),
    }[kind]
    return chance.choice(fitting.nonzero().flatten().tolist() or range(len(logits)))


def verify_batch(case: VerifyCase) -> VerifyFacts:
    torch.manual_seed(case.seed)
    chance, dtype = random.Random(case.seed), getattr(torch, case.dtype)
    kernels = _kernels(case, [row.temperature for row in case.rows], case.steps, dtype)
    requests = range(len(case.rows))
    positions = [_FIRST_POSITION + request for request in requests]
    targets = [torch.stack([_target_row(case, chance) for _ in range(row.width + 1)]) for row in case.rows]
    drafts = [
        [_draft_token(kind, logits[step], chance) for step, kind in enumerate(row.drafts)]
        + [-1] * row.placeholders
        for row, logits in zip(case.rows, targets, strict=True)
    ]
    if case.probabilistic:  # only to store draft logits, under which every token is possible
        for step in range(case.steps):
            kernels.draft(requests, torch.randn(len(requests), case.vocab).to(dtype), positions, step)
    emitted = kernels.verify(requests, torch.cat(targets), drafts, positions)
    rows: list[VerifiedRow] = [
        {
            "drafts": row_drafts,
            "emitted": tokens,
            "best": logits.float().argmax(-1).tolist(),
            "possible": [
                0 <= token < case.vocab and bool(row[token].isfinite())
                for token, row in zip(tokens, logits, strict=False)
            ],
        }
        for row_drafts, tokens, logits in zip(drafts, emitted, targets, strict=True)
    ]
    return {"rows": rows}


class _Chains:
    """Sequences of live tokens, each known by its number among them."""

    def __init__(self, case: DistributionCase) -> None:
        self._case = case
        self._live = _edge_tokens(case.vocab, len(case.target), random.Random(case.seed))
        self._numbers = {token: number for number, token in enumerate(self._live)}
        self._target = self._logits(case.target)
        self._draft = self._logits(case.draft) * case.temperature
        self.transitions = [[0] * len(self._live) for _ in self._live]
        self.strays = 0
        self.first_drafts_accepted = 0

    def generate(self, count: int) -> None:
        case = self._case
        width = case.steps + case.placeholders
        kernels = _kernels(case, [case.temperature] * count, width, torch.float32)
        chains = {request: [0] for request in range(count)}
        while chains:
            for request, tokens in zip(list(chains), self._round(kernels, chains), strict=True):
                chain = chains[request]
                self.first_drafts_accepted += len(chain) == 1 and len(tokens) > 1
                sound = bool(tokens) and all(token in self._numbers for token in tokens)
                self.strays += not sound
                for token in tokens[: case.length + 1 - len(chain)] if sound else ():
                    self.transitions[chain[-1]][self._numbers[token]] += 1
                    chain.append(self._numbers[token])
                if not sound or len(chain) > case.length:
                    del chains[request]

    def _round(self, kernels: SamplerKernels, chains: dict[int, list[int]]) -> list[list[int]]:
        case, requests = self._case, list(chains)
        positions = [_FIRST_POSITION + len(chain) for chain in chains.values()]
        contexts, columns = [[chain[-1] for chain in chains.values()]], []
        for step in range(case.steps):
            columns.append(kernels.draft(requests, self._draft[contexts[-1]], positions, step))
            contexts.append([self._numbers.get(token, 0) for token in columns[-1]])
        # What follows a placeholder means nothing, so it gets another distribution than the real last row.
        contexts += [[(number + 1) % len(self._live) for number in contexts[-1]]] * case.placeholders
        drafts = [[*row, *[-1] * case.placeholders] for row in zip(*columns, strict=True)]
        return kernels.verify(requests, self._target[torch.tensor(contexts).T.flatten()], drafts, positions)

    def _logits(self, weights: tuple[int, ...]) -> torch.Tensor:
        table = torch.zeros(len(weights), self._case.vocab)
        table[:, self._live] = torch.tensor([next_token_odds(weights, n) for n in range(len(weights))])
        return table.log()


def sample_sequences(case: DistributionCase) -> DistributionFacts:
    torch.manual_seed(case.seed)
    chains = _Chains(case)
    for start in range(0, case.samples, _BATCH):
        chains.generate(min(_BATCH, case.samples - start))
    return {
        "transitions": chains.transitions,
        "strays": chains.strays,
        "first_drafts_accepted": chains.first_drafts_accepted,
    }
