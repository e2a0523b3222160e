"""Calls vLLM's draft sampler and rejection kernels, whose arguments differ from release to release."""

from __future__ import annotations

import inspect
import itertools
import typing
from collections.abc import Sequence
from typing import Any

import torch

from vllm_harness.gpu.errors import Unsupported
from vllm_harness.kernels.adapters.backend_parts import StandIn


def _mode_arguments(steps: int, device: str) -> dict[str, dict[str, Any]]:
    """What vLLM's RejectionSampler passes to the kernels for each `rejection_sample_method`."""
    return {
        "standard": {},
        "block": {"use_block_verification": True},
        "synthetic": {"synthetic_conditional_rates": torch.full((steps,), 0.9, device=device)},
        "fly": {"fly_window_size": 1, "fly_entropy_threshold": 0.0},
    }


def sampler_modes() -> dict[str, bool]:
    """Each mode that the target declares, and whether its kernels can be called that way."""
    from vllm.config.speculative import RejectionSampleMethod
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

    known, accepted = _mode_arguments(1, "cpu"), inspect.signature(rejection_sample).parameters
    return {
        mode: mode in known and all(name in accepted for name in known[mode])
        for mode in typing.get_args(RejectionSampleMethod)
    }


def _bare_speculator() -> Any:
    """A speculator with no model: its hidden states are taken for its logits."""
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    class Bare(DraftModelSpeculator):  # type: ignore[misc]
        def __init__(self) -> None:
            self.model = StandIn(compute_logits=lambda hidden_states: hidden_states)
            self.use_fp64_gumbel = self.use_local_argmax_reduction = False
            self.draft_watermarker = self.acceptance_estimator = None

    Bare.__abstractmethods__ = frozenset()
    return Bare()


class SamplerKernels:
    """The sampler's state for a batch. Requests sit in its slots in reverse, as a batch is in no order."""

    def __init__(
        self,
        mode: str,
        temperatures: Sequence[float],
        seeds: torch.Tensor,
        *,
        steps: int,
        vocab: int,
        draft_dtype: torch.dtype | None,
        device: str = "cuda",
    ) -> None:
        """Without a `draft_dtype`, drafts are greedy and no draft logits are kept."""
        from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

        if not sampler_modes().get(mode):
            raise Unsupported("the target's rejection kernels do not have the case's mode")
        self._device, self._steps = device, steps
        self._mode = _mode_arguments(steps, device)[mode]
        self._temperatures = self._tensor(temperatures[::-1], torch.float32)
        self._seeds = seeds.to(device)
        self._speculator = _bare_speculator()
        self._reject = rejection_sampler_utils.rejection_sample
        self._draft_logits = None
        if draft_dtype is not None:
            shape, place = (len(seeds), steps, vocab), {"dtype": draft_dtype, "device": device}
            cache = getattr(rejection_sampler_utils, "DraftLogitsCache", None)
            self._draft_logits = cache(*shape, fill=0.0, **place) if cache else torch.zeros(shape, **place)

    def draft(
        self, requests: Sequence[int], logits: torch.Tensor, last_positions: Sequence[int], step: int
    ) -> list[int]:
        """Each request's draft number `step`. `last_positions` are those of their last verified tokens."""
        # The older form takes the position of the drafter's input, one before that of the token it reads.
        older = "positions" in inspect.signature(self._speculator.sample_draft).parameters
        tokens: list[int] = self._speculator.sample_draft(
            logits.to(self._device),
            self._tensor([position + step - older for position in last_positions], torch.int64),
            self._slots(requests),
            self._temperatures,
            self._seeds,
            self._tensor(step, torch.int64),
            self._draft_logits,
        ).tolist()
        return tokens

    def verify(
        self,
        requests: Sequence[int],
        logits: torch.Tensor,
        drafts: Sequence[Sequence[int]],
        last_positions: Sequence[int],
    ) -> list[list[int]]:
        """What each request emits. `logits` has a row for each draft and one more, after temperature."""
        widths = [len(row) + 1 for row in drafts]
        offsets = [offset for width in widths for offset in range(width)]
        owners = [index for index, width in enumerate(widths) for _ in range(width)]
        slots = self._slots(requests)
        tokens, counts = self._reject(
            logits.to(self._device),
            self._draft_logits,
            self._tensor([token for row in drafts for token in (0, *row)]),
            self._tensor([0, *itertools.accumulate(widths)]),
            self._tensor(last_positions, torch.int64)[owners] + self._tensor(offsets),
            slots,
            slots[owners],
            self._tensor(offsets),
            self._temperatures,
            self._seeds,
            self._steps,
            **self._mode,
        )
        return [row[:count] for row, count in zip(tokens.tolist(), counts.tolist(), strict=True)]

    def _slots(self, requests: Sequence[int]) -> torch.Tensor:
        return len(self._seeds) - 1 - self._tensor(requests, torch.int64)

    def _tensor(self, values: Any, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=self._device)
