"""Stands between the model runner and the speculator, to see each proposal and the logits behind it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from vllm_harness.inside.speculative.engine import Engine
from vllm_harness.inside.speculative.placement import PlacementWatch


@dataclass(frozen=True)
class Proposal:
    """One request's drafts, and the fate of those before them."""

    request: str
    slot: int  # the request's row in the model runner's state
    prefix: tuple[int, ...]  # the prompt and all tokens so far
    drafts: list[int]
    logits: torch.Tensor | None  # a row for each draft, before temperature
    verified: int
    accepted: int
    near_limit: bool  # vLLM clamps positions at the model's length, so the drafter may compute anything


class DrafterWatch:
    """`on_proposal` may return other drafts, which the target then gets in their place."""

    def __init__(self, engine: Engine, on_proposal: Callable[[Proposal], list[int] | None]) -> None:
        self.on_proposal = on_proposal
        self.placement = PlacementWatch(engine)
        self.stray_tokens: list[int] = []
        self._engine, self._speculator = engine, engine.speculator
        self._sampled_logits: dict[tuple[int, int], torch.Tensor] = {}  # by slot and draft number
        self._propose = self._speculator.propose
        self._speculator.propose = self._watched_propose
        if hasattr(self._speculator, "sample_draft"):
            self._watch_sampling()

    def _watch_sampling(self) -> None:
        """vLLM keeps the logits only of probabilistic drafts. Those of greedy ones are seen on their way."""
        sample, compute = self._speculator.sample_draft, self._speculator.compute_draft_logits
        computed: list[torch.Tensor] = []

        def compute_draft_logits(*args: Any, **kwargs: Any) -> torch.Tensor:
            computed.append(compute(*args, **kwargs))
            return computed[-1]

        def sample_draft(*args: Any, **kwargs: Any) -> Any:
            computed.clear()
            tokens = sample(*args, **kwargs)
            given = _arguments("DraftModelSpeculator", "sample_draft", args, kwargs)
            slots = given["idx_mapping"]
            if len(computed) == 1 and len(computed[0]) == len(slots):
                places = zip(slots.tolist(), given["draft_step"].expand(len(slots)).tolist(), strict=True)
                self._sampled_logits.update(zip(places, computed[0].clone(), strict=True))
            return tokens

        self._speculator.sample_draft = sample_draft
        self._speculator.compute_draft_logits = compute_draft_logits

    def _watched_propose(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        given = _arguments("BaseSpeculator", "propose", args, kwargs)
        batch = given["input_batch"]
        sampled, rejected = given["num_sampled"].tolist(), given["num_rejected"].tolist()
        lengths = batch.seq_lens[: batch.num_reqs].tolist()
        self._sampled_logits.clear()
        with self.placement.watching(batch.req_ids, rejected):
            drafts = self._propose(*args, **kwargs)

        state, most = self._engine.runner.req_states, self._engine.config.num_speculative_tokens
        wanted = given.get("num_speculative_tokens", most)
        for row, slot in enumerate(batch.idx_mapping.tolist()):
            if not sampled[row]:  # in the middle of its prompt, so its drafts are never used
                continue
            tokens = drafts[row, :wanted].tolist()
            strays = [token for token in tokens if not -1 <= token < self._engine.vocab]
            self.stray_tokens += strays
            proposal = Proposal(
                request=batch.req_ids[row],
                slot=slot,
                prefix=tuple(state.all_token_ids.gpu[slot, : int(state.total_len.gpu[slot])].tolist()),
                drafts=tokens,
                logits=self._logits(slot, len(tokens)),
                verified=0 if batch.is_prefilling_np[row] else sampled[row] - 1 + rejected[row],
                accepted=sampled[row] - 1,
                near_limit=lengths[row] + most + 1 >= self._engine.max_length,
            )
            # A stray token is on record by now, and would only crash the target's embedding.
            if replacement := self.on_proposal(proposal) or ([0] * len(tokens) if strays else None):
                with torch.inference_mode():
                    drafts[row, : len(tokens)] = torch.tensor(replacement)
        return drafts

    def _logits(self, slot: int, count: int) -> torch.Tensor | None:
        if count and self._speculator.draft_logits is not None:
            return self._speculator.draft_logits.values[slot, :count].to("cpu", copy=True).float()
        if count and all((slot, step) in self._sampled_logits for step in range(count)):
            return torch.stack([self._sampled_logits[slot, step] for step in range(count)]).cpu().float()
        return None


def _arguments(owner: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """By the names that vLLM's base class gives them, whatever an override calls them."""
    from vllm.v1.worker.gpu.spec_decode import speculator

    names = list(inspect.signature(getattr(getattr(speculator, owner), method)).parameters)[1:]
    return dict(zip(names, args, strict=False)) | kwargs
