"""Hypothesis strategies for the `run` stage and the rejection sampler."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeVar, get_args

from hypothesis import strategies as st

from vllm_harness.strategies.command_line import Options
from vllm_harness.strategies.speculative.case import (
    DRAFT_LENGTH,
    DRAFT_SAMPLING,
    DRAFT_SCHEDULE,
    PLAIN_OPTIONS,
    VERIFICATION,
    Request,
    RunCase,
)
from vllm_harness.strategies.speculative.sampler_cases import (
    DistributionCase,
    DraftKind,
    DraftRow,
    Regime,
    VerifyCase,
)

T = TypeVar("T")
U = TypeVar("U")

_SEEDS = st.integers(0, 1 << 20)
_TEMPERATURES = st.sampled_from([0.5, 1.0, 2.0])
_MOST_DRAFTS = 5
_BLOCKS = "num-gpu-blocks-override"


def _sometimes(values: st.SearchStrategy[T], *, one_in: int, otherwise: U) -> st.SearchStrategy[T | U]:
    return st.sampled_from(range(one_in)).flatmap(lambda n: values if n == one_in - 1 else st.just(otherwise))


@st.composite
def engine_options(draw: st.DrawFn) -> Options:
    """Only those that differ from the plain engine's."""
    drafts = draw(st.integers(1, _MOST_DRAFTS))
    block = draw(_sometimes(st.just(32), one_in=6, otherwise=16))
    length = draw(_sometimes(st.sampled_from([32, 33, 40, 47, 48]), one_in=2, otherwise=96))
    seqs = draw(_sometimes(st.integers(1, 3), one_in=4, otherwise=8))
    # The null block, one sequence of full length, and hardly more: requests must preempt each other.
    few_blocks = st.integers(1, 2).map(lambda spare: math.ceil(length / block) + spare)
    small_budgets = st.sampled_from([1, 5, 8, 16, 17]).map(lambda tokens: max(tokens, seqs, drafts + 2))
    schedules = st.integers(0, drafts - 1).map(lambda fewer: [[1, 1, drafts], [2, 8, fewer]])
    options = {
        DRAFT_LENGTH: drafts,
        DRAFT_SAMPLING: draw(_sometimes(st.just("probabilistic"), one_in=2, otherwise=None)),
        VERIFICATION: draw(_sometimes(st.just("block"), one_in=5, otherwise=None)),
        DRAFT_SCHEDULE: draw(_sometimes(schedules, one_in=6, otherwise=None)),
        "block-size": block,
        "max-model-len": length,
        "max-num-seqs": seqs,
        _BLOCKS: draw(_sometimes(few_blocks, one_in=2, otherwise=None)) if length < 96 else None,
        "max-num-batched-tokens": draw(_sometimes(small_budgets, one_in=3, otherwise=None)),
        "enable-prefix-caching": draw(st.sampled_from([True, True, False])),
        "async-scheduling": draw(st.booleans()),
    }
    return {name: value for name, value in options.items() if value not in (None, PLAIN_OPTIONS.get(name))}


@st.composite
def requests(draw: st.DrawFn, *, options: Options) -> Request:
    """Lengths crowd just before a block's edge and the model's limit, so that drafts reach across them."""
    settings = PLAIN_OPTIONS | options
    block, limit, drafts = settings["block-size"], settings["max-model-len"], settings[DRAFT_LENGTH]
    caching = settings["enable-prefix-caching"]
    edge = draw(st.sampled_from([0, block, block, 32, min(limit, 48)]))
    prompt = max(1, min(limit - 1, edge + draw(st.integers(-drafts - 2, 4))))
    temperature = draw(_sometimes(_TEMPERATURES, one_in=5, otherwise=0.0))
    script = st.lists(st.integers(0, drafts), max_size=0 if temperature else 3)
    return Request(
        prompt=prompt,
        max_tokens=draw(st.sampled_from([6, 1, 2, 3, 4, 8, 10])),
        shared=draw(st.sampled_from([block, block, 32, block + 1, limit, 0])) if caching else 0,
        arrival=draw(_sometimes(st.integers(1, 6), one_in=2, otherwise=0)),
        temperature=temperature,
        script=tuple(draw(script)),
        stop_at=draw(_sometimes(st.integers(0, 6), one_in=4, otherwise=None)),
    )


@st.composite
def _growing_request(draw: st.DrawFn, options: Options) -> Request:
    """It is admitted with one block, drafts and all, and soon needs a second."""
    block, drafts = (PLAIN_OPTIONS | options)["block-size"], options[DRAFT_LENGTH]
    room = draw(st.integers(0, 2))
    return dataclasses.replace(
        draw(requests(options=options)),
        prompt=block - drafts - 1 - room,
        max_tokens=drafts + room + draw(st.integers(3, 4)),
        arrival=draw(st.integers(0, 1)),
        stop_at=None,
    )


def scenarios(*, options: Options) -> st.SearchStrategy[RunCase]:
    """Run cases that lack only a method."""
    batches = st.sampled_from([2, 1, 3, 3]).flatmap(
        lambda size: st.tuples(*[requests(options=options)] * size)
    )
    if blocks := options.get(_BLOCKS):
        # Too many to have two blocks each, so that one is preempted. Chance alone almost never gets there.
        batches |= st.tuples(*[_growing_request(options)] * max(2, (blocks + 1) // 2))
    against_plain = _sometimes(st.just(True), one_in=10, otherwise=False)
    return st.builds(RunCase, batches, st.just(options), seed=_SEEDS, against_plain=against_plain)


def crowds() -> st.SearchStrategy[RunCase]:
    """Many short requests at a temperature: enough drafts to tell how they are drawn."""
    crowd = st.builds(Request, prompt=st.just(2), temperature=_TEMPERATURES, copies=st.just(48))
    options = st.just({DRAFT_LENGTH: 4, DRAFT_SAMPLING: "probabilistic", "max-num-seqs": 16})
    return st.builds(RunCase, st.tuples(crowd), options, seed=_SEEDS)


def verify_cases(*, modes: Sequence[str]) -> st.SearchStrategy[VerifyCase]:
    kinds = st.sampled_from(["best", "best", *get_args(DraftKind)])
    rows = st.builds(
        DraftRow,
        drafts=st.lists(kinds, max_size=4).map(tuple),
        placeholders=_sometimes(st.integers(1, 3), one_in=3, otherwise=0),
        temperature=st.just(0.0) | _TEMPERATURES,
    )
    return st.builds(
        VerifyCase,
        mode=st.sampled_from(modes),
        probabilistic=st.booleans(),
        # Around the kernels' blocks of 1,024 and 8,192 tokens, and three of those, which is no power of two.
        vocab=st.sampled_from([4, 1, 2, 61, 1023, 1024, 1025, 2050, 8191, 8193, 16385]),
        seed=_SEEDS,
        rows=st.lists(rows, min_size=1, max_size=4).map(tuple),
        regime=st.sampled_from(get_args(Regime)),
        dtype=st.sampled_from(["float32", "float32", "float16", "bfloat16"]),
    )


@st.composite
def distribution_cases(draw: st.DrawFn, *, modes: Sequence[str], tokens: int = 2400) -> DistributionCase:
    """Each has `tokens` draws. Draft and target agree closely, loosely, or are built to be at odds."""
    weights = st.tuples(*[st.integers(1, 9)] * 3)
    target: tuple[int, ...] = draw(weights)
    draft: tuple[int, ...]
    shape = draw(st.sampled_from(["at odds", "agreeing", "any"]))
    if shape == "at odds":  # half the drafts are refused, and the rest of the target is split in two
        target, draft = (0, draw(st.integers(6, 8)), 3), (1, 1, 0)
    elif shape == "agreeing":
        target, draft = (target[0] + 15, *target[1:]), (9, *target[1:])
    else:
        draft = draw(weights)
    # A bias of resampling is clearest in the first token. One that builds up over rounds needs a sequence.
    length = draw(st.sampled_from({"at odds": [1], "agreeing": [6], "any": [1, 6]}[shape]))
    return DistributionCase(
        mode=draw(st.sampled_from(modes)),
        probabilistic=shape == "at odds" or draw(st.booleans()),
        vocab=draw(st.sampled_from([4, 4, 1025])),
        seed=draw(_SEEDS),
        target=target,
        draft=draft,
        steps=draw(st.integers(1, 4 if length > 1 else 2)),
        placeholders=draw(_sometimes(st.integers(1, 2), one_in=4, otherwise=0)),
        temperature=draw(_TEMPERATURES),
        length=length,
        samples=tokens // length,
    )
