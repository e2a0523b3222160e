"""Hypothesis strategies for the `run` stage and the rejection sampler.

Every list of choices has the simplest first, since that is where Hypothesis shrinks to. Repeats are weights.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeVar, get_args

from hypothesis import strategies as st

from vllm_harness.strategies.command_line import Options
from vllm_harness.strategies.engine.profiles import METHOD_DRAFTS
from vllm_harness.strategies.plain import suggestion
from vllm_harness.strategies.speculative.case import (
    AS_SERVED,
    DRAFT_LENGTH,
    DRAFT_SAMPLING,
    DRAFT_SCHEDULE,
    PLAIN_OPTIONS,
    VERIFICATION,
    Request,
    RunCase,
)
from vllm_harness.strategies.speculative.method_setups import KNOWN_METHODS, MethodSetup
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
_TEMPERATURES = st.sampled_from([1.0, 0.5, 2.0])
_EXACT_MODES = ("standard", "block")
_MOST_DRAFTS = 5
_SEQUENCE = 6  # tokens
_BLOCKS = "num-gpu-blocks-override"


def _sometimes(values: st.SearchStrategy[T], *, one_in: int, otherwise: U) -> st.SearchStrategy[T | U]:
    """The value is drawn either way, so that turning it off leaves every later draw where it was."""
    drawn = st.tuples(st.sampled_from(range(one_in)), values)
    return drawn.map(lambda pair: pair[1] if pair[0] == one_in - 1 else otherwise)


# Made once, since Hypothesis validates each new strategy.
_HEAT = _sometimes(_TEMPERATURES, one_in=5, otherwise=0.0)
_ARRIVALS = _sometimes(st.integers(1, 6), one_in=2, otherwise=0)
_STOPS = _sometimes(st.integers(0, 6), one_in=4, otherwise=None)
_AGAINST_PLAIN = _sometimes(st.just(True), one_in=10, otherwise=False)


def _some(values: st.SearchStrategy[T], *, most: int) -> st.SearchStrategy[tuple[T, ...]]:
    """At least one. Each has a switch, since Hypothesis cannot delete an item of many draws from a list."""
    switched = st.tuples(*[st.tuples(st.sampled_from([False] + [True] * 5), values)] * most)
    return switched.map(lambda pairs: tuple(value for on, value in pairs if on) or (pairs[-1][1],))


@st.composite
def engine_options(draw: st.DrawFn) -> Options:
    """Only those that differ from the plain engine's."""
    drafts = draw(st.integers(1, _MOST_DRAFTS))
    block = draw(_sometimes(st.just(32), one_in=6, otherwise=16))
    length = draw(_sometimes(st.sampled_from([32, 33, 40, 47, 48]), one_in=2, otherwise=96))
    seqs = draw(_sometimes(st.integers(1, 3), one_in=4, otherwise=8))
    # The null block, one sequence of full length, and hardly more: requests must preempt each other.
    few_blocks = st.integers(1, 2).map(
        lambda spare: math.ceil(length / block) + spare if length < 96 else None
    )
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
        _BLOCKS: draw(_sometimes(few_blocks, one_in=2, otherwise=None)),
        "max-num-batched-tokens": draw(_sometimes(small_budgets, one_in=3, otherwise=None)),
        "enable-prefix-caching": draw(st.sampled_from([False, True, True])),
        "async-scheduling": draw(st.booleans()),
        **draw(_sometimes(st.just(AS_SERVED), one_in=2, otherwise={})),
    }
    return {name: value for name, value in options.items() if value not in (None, PLAIN_OPTIONS.get(name))}


@st.composite
def requests(draw: st.DrawFn, *, options: Options) -> Request:
    """Lengths crowd just before a block's edge and the model's limit, so that drafts reach across them."""
    settings = PLAIN_OPTIONS | options
    block, limit, drafts = settings["block-size"], settings["max-model-len"], settings[DRAFT_LENGTH]
    caching = settings["enable-prefix-caching"]
    edges = (0, block, block, 32, min(limit, 48))
    prompts = sorted(max(1, min(limit - 1, edge + step)) for edge in edges for step in range(-drafts - 2, 5))
    shared = draw(st.sampled_from([0, block, block, block + 1, 32, limit]))
    temperature = draw(_HEAT)
    script = draw(st.lists(st.integers(0, drafts), max_size=3))
    return Request(
        prompt=draw(st.sampled_from(prompts)),
        max_tokens=draw(st.sampled_from([2, 1, 3, 4, 6, 6, 8, 10])),
        shared=shared if caching else 0,
        arrival=draw(_ARRIVALS),
        temperature=temperature,
        script=() if temperature else tuple(script),
        stop_at=draw(_STOPS),
    )


def _growing(request: Request, options: Options) -> Request:
    """It is admitted with one block, drafts and all, and soon needs a second."""
    block, drafts = (PLAIN_OPTIONS | options)["block-size"], options[DRAFT_LENGTH]
    room = request.prompt % 3
    return dataclasses.replace(
        request,
        prompt=block - drafts - 1 - room,
        max_tokens=drafts + room + 3 + request.max_tokens % 2,
        arrival=request.arrival % 2,
        stop_at=None,
    )


@st.composite
def scenarios(draw: st.DrawFn, *, options: Options, max_requests: int = 3) -> RunCase:
    """Run cases that lack only a method."""
    batch = draw(_some(requests(options=options), most=max_requests))
    # Too many to have two blocks each, so that one is preempted. Chance alone almost never gets there.
    # It is made from the same draws, since Hypothesis takes whatever has fewer for the simpler.
    crowd = max(2, (options.get(_BLOCKS, 0) + 1) // 2)
    if draw(st.booleans()) and _BLOCKS in options and crowd <= max_requests:
        batch = tuple(_growing(request, options) for request in (batch * crowd)[:crowd])
    return RunCase(batch, options, seed=draw(_SEEDS), against_plain=draw(_AGAINST_PLAIN))


def run_cases(
    *,
    methods: Sequence[str] = tuple(METHOD_DRAFTS),
    like: str | None = None,
    plugins: Sequence[str] = (),
    max_requests: int = 3,
) -> st.SearchStrategy[RunCase]:
    """A tiny engine with one of the speculative `methods`, and requests that it can serve.

    A method of your own comes from `plugins`, and takes the target and draft of the method that it is `like`.
    It shrinks toward the first method, with one draft and one short greedy request.
    """
    if isinstance(methods, str) or not methods or max_requests < 1:
        raise ValueError("run_cases needs a list of methods, and max_requests of at least 1")
    setups = [MethodSetup(name, like or name, plugins=tuple(plugins)) for name in methods]
    for name in (setup.like for setup in setups if setup.like not in KNOWN_METHODS):
        raise ValueError(
            f"unknown method {name!r} (give your own a `like`); {suggestion(name, KNOWN_METHODS)}"
        )
    served = engine_options().flatmap(lambda options: scenarios(options=options, max_requests=max_requests))
    return st.builds(MethodSetup.run_case, st.sampled_from(setups), served)


def crowds() -> st.SearchStrategy[RunCase]:
    """Many short requests at a temperature: enough drafts to tell how they are drawn."""
    crowd = st.builds(Request, prompt=st.just(2), temperature=_TEMPERATURES, copies=st.just(48))
    options = st.just({DRAFT_LENGTH: 4, DRAFT_SAMPLING: "probabilistic", "max-num-seqs": 16})
    return st.builds(RunCase, st.tuples(crowd), options, seed=_SEEDS)


def _modes(modes: Sequence[str]) -> st.SearchStrategy[str]:
    if isinstance(modes, str) or not modes:
        raise ValueError(f"modes must be a list of rejection sampling methods, such as {list(_EXACT_MODES)}")
    return st.sampled_from(modes)


def verify_cases(*, modes: Sequence[str] = _EXACT_MODES) -> st.SearchStrategy[VerifyCase]:
    """One batch for the rejection sampler. It shrinks toward one greedy row with no draft."""
    kinds = st.sampled_from(["best", "best", *get_args(DraftKind)])
    rows = st.builds(
        DraftRow,
        drafts=st.lists(kinds, max_size=4).map(tuple),
        placeholders=_sometimes(st.integers(1, 3), one_in=3, otherwise=0),
        temperature=_sometimes(_TEMPERATURES, one_in=2, otherwise=0.0),
    )
    return st.builds(
        VerifyCase,
        mode=_modes(modes),
        probabilistic=st.booleans(),
        # Around the kernels' blocks of 1,024 and 8,192 tokens, and three of those, which is no power of two.
        vocab=st.sampled_from([4, 1, 2, 61, 1023, 1024, 1025, 2050, 8191, 8193, 16385]),
        seed=_SEEDS,
        rows=_some(rows, most=4),
        regime=st.sampled_from(get_args(Regime)),
        dtype=st.sampled_from(["float32", "float32", "float16", "bfloat16"]),
    )


def distribution_cases(
    *, modes: Sequence[str] = _EXACT_MODES, tokens: int = 2400
) -> st.SearchStrategy[DistributionCase]:
    """Each has `tokens` draws. It shrinks toward single tokens, with one greedy draft and even odds."""
    if tokens < _SEQUENCE:
        raise ValueError(f"tokens is {tokens}; it must be at least {_SEQUENCE}")
    return _distribution_cases(_modes(modes), tokens)


@st.composite
def _distribution_cases(draw: st.DrawFn, modes: st.SearchStrategy[str], tokens: int) -> DistributionCase:
    """Draft and target agree loosely, closely, or are built to be at odds."""
    weights = st.tuples(*[st.integers(1, 9)] * 3)
    target, draft = draw(weights), draw(weights)
    shape = draw(st.sampled_from(["any", "agreeing", "at odds"]))
    if shape == "at odds":  # half the drafts are refused, and the rest of the target is split in two
        target, draft = (0, 6 + target[1] % 3, 3), (1, 1, 0)
    elif shape == "agreeing":
        target, draft = (target[0] + 15, *target[1:]), (9, *target[1:])
    # A bias of resampling is clearest in the first token. One that builds up over rounds needs a sequence.
    length = {"at odds": 1, "agreeing": _SEQUENCE}.get(shape, draw(st.sampled_from([1, _SEQUENCE])))
    return DistributionCase(
        mode=draw(modes),
        probabilistic=draw(st.booleans()) or shape == "at odds",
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
