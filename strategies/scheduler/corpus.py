"""Traces from a seed alone, which no version of Hypothesis changes."""

from __future__ import annotations

import random

from vllm_harness.strategies.scheduler.actions import Add, Run, Step
from vllm_harness.strategies.scheduler.builder import LAYOUTS, Choose, build_engine, build_trace
from vllm_harness.strategies.scheduler.case import Trace

_TRACES_AN_ENGINE = 5  # an engine's config costs as much as a few traces


def edge_trace(engine: Trace) -> Trace:
    """A prompt of whole blocks twice, then the longest prompt, then the longest answer."""
    blocks, longest = (Run(2 * engine.block_size),), (Run(engine.max_len - 1, 300),)
    prompts = (Add(0, blocks), Step(4), Add(1, blocks), Add(2, longest))
    return engine.replace(steps=(*prompts, Add(3, (Run(1, 500),), engine.max_len)))


def seeded_traces(seed: int, engines: int) -> list[Trace]:
    """The layouts take turns."""
    traces: list[Trace] = []
    for number in range(engines):
        choose = random.Random(f"{seed} {number}").choice
        engine = build_engine(choose, [LAYOUTS[(seed + number) % len(LAYOUTS)]])
        traces += _traces_on(engine, choose)
    return traces


def plain_traces() -> list[Trace]:
    """On the engine with no option, in the smallest pool: what most users have, and few drawn engines are."""
    return _traces_on(Trace(async_scheduling=True), random.Random(0).choice)


def _traces_on(engine: Trace, choose: Choose) -> list[Trace]:
    return [edge_trace(engine), *(build_trace(choose, engine) for _ in range(_TRACES_AN_ENGINE))]
