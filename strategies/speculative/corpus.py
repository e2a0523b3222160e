"""What `check` runs in the speculative suite. Run cases here lack only a method."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import get_args

from vllm_harness.strategies.engine.feature_requests import DRAFTED_REQUESTS
from vllm_harness.strategies.speculative.case import AS_SERVED, DRAFT_LENGTH, DRAFT_SAMPLING, Request, RunCase
from vllm_harness.strategies.speculative.sampler_cases import DistributionCase, DraftRow, Regime, VerifyCase

# With 3 drafts, this also runs DSpark short of its block of 5.
CACHED = RunCase(
    (
        Request(prompt=17, shared=17, max_tokens=7, script=(1, 3, 0)),
        Request(prompt=18, shared=16, max_tokens=4, arrival=1, temperature=0.7),
        Request(prompt=19, shared=17, max_tokens=6, arrival=2, script=(3,), stop_at=2),
    ),
    {
        DRAFT_LENGTH: 3,
        DRAFT_SAMPLING: "probabilistic",
        "enable-prefix-caching": True,
        "async-scheduling": True,
    },
)
SERVED = dataclasses.replace(CACHED, options=CACHED.options | AS_SERVED)
WITH_FEATURES = RunCase(
    (Request(prompt=3),), AS_SERVED | {"async-scheduling": True}, sampled=DRAFTED_REQUESTS
)
# Three usable blocks for requests that need four, in chunks, and one of them runs into the model's limit.
CRAMPED = RunCase(
    (
        Request(prompt=12, max_tokens=8, script=(2, 0)),
        Request(prompt=13, max_tokens=5),
        Request(prompt=28, max_tokens=9, arrival=4, script=(2,)),
    ),
    {DRAFT_LENGTH: 2, "max-model-len": 33, "num-gpu-blocks-override": 4, "max-num-batched-tokens": 16},
)
# A method's own architecture may have more groups of layers, each of which takes blocks.
CRAMPED_HYBRID = dataclasses.replace(CRAMPED, options=CRAMPED.options | {"num-gpu-blocks-override": 10})
CROWD = RunCase(
    (Request(prompt=2, temperature=1.0, copies=16),),
    {DRAFT_LENGTH: 4, DRAFT_SAMPLING: "probabilistic", "max-num-seqs": 16},
)

_ROWS = (
    DraftRow(("best", "best", "best")),
    DraftRow(("best", "other", "best")),
    DraftRow(("tied", "best")),
    DraftRow(("best",), placeholders=2),
    DraftRow(),
    DraftRow(("best", "best"), temperature=1.0),
    DraftRow(("best", "impossible", "best"), temperature=0.5),
    DraftRow(("best",), placeholders=2, temperature=1.0),
    DraftRow(placeholders=3, temperature=2.0),
)


def exact_cases(mode: str) -> Iterator[VerifyCase]:
    vocabs = itertools.cycle((4, 1025, 8193, 61, 1))
    for regime, probabilistic in itertools.product(get_args(Regime), (False, True)):
        yield VerifyCase(mode, probabilistic, next(vocabs), rows=_ROWS, regime=regime)


def statistical_cases(mode: str) -> Iterator[DistributionCase]:
    # The most resampling, between two tokens of which the draft has offered only one.
    yield DistributionCase(mode, probabilistic=True, target=(0, 7, 3), draft=(1, 1, 0), samples=2000)
    # Long runs of accepted drafts, so that a round reuses positions that the round before it looked at.
    yield DistributionCase(mode, target=(7, 3), draft=(3, 2), steps=5, length=5, samples=500)
    yield DistributionCase(
        mode, probabilistic=True, steps=2, placeholders=1, temperature=0.5, length=3, samples=100
    )


def control_case(lossy_mode: str) -> DistributionCase:
    """The test has to see the bias of a mode that is lossy by design."""
    return DistributionCase(
        lossy_mode, probabilistic=True, target=(2, 5, 3), draft=(5, 3, 2), steps=2, samples=300
    )
