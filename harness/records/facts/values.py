"""The facts of the `run` stage, and the one measure of how far apart two answers are."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TypedDict

from vllm_harness.records.facts.engine import ServeFacts
from vllm_harness.records.facts.outputs import Sketch

# The likeliest tokens with their log-probabilities, or the elements of a pooled vector. None is not finite.
Row = dict[str, float | None]
NOT_FINITE = 1e9  # a gap that JSON can hold
# Two runs each err on their own, and independent errors add in quadrature.
BETWEEN_RUNS = math.sqrt(2)


class Answer(TypedDict):
    text: list[int]  # the prompt, and what was generated
    rows: dict[str, Row]  # by the position of the last token that each has seen


class Gap(TypedDict):
    """The widest that one comparison found."""

    size: float
    allowed: float
    request: int
    position: int
    rows: int  # compared, in all
    layer: str  # the first at which vLLM parts from the reference, if the gap is too wide and one is found
    where: str


class BreachOfFeature(TypedDict):
    request: int
    feature: str  # a field of vLLM's SamplingParams
    message: str
    cause: str  # tells defects of one feature apart, so that a known one hides no other


class Ran(TypedDict):
    answers: list[Answer]
    gaps: dict[str, Gap]  # "reference", "prefill", "alone", "greedy", "image" and each exercise, if made
    tolerance: float
    tied: list[list[int]]  # for each request, the positions at which rounding may choose other experts
    unfilled: list[str]  # parameters that the checkpoint left, wholly or in part, as they were
    no_reference: str  # why transformers was not asked
    misuses: list[str]  # calls of a compiled operator that can only give garbage
    outputs: list[Sketch]
    breaches: list[BreachOfFeature]
    features: dict[str, int]  # how many requests with each were judged


class RunFacts(ServeFacts, Ran):
    pass


def distance(first: Row, second: Row) -> float:
    """A token that one row leaves out is at most as likely there as the last that it lists."""
    rows = [{key: value for key, value in row.items() if value is not None} for row in (first, second)]
    if not (0 < len(rows[0]) == len(first) and 0 < len(rows[1]) == len(second)):
        return NOT_FINITE
    return max(
        abs(value - other[key]) if key in other else value - min(other.values())
        for own, other in (rows, rows[::-1])
        for key, value in own.items()
    )


def distances(first: Answer, second: Answer, tied: Collection[int]) -> dict[int, float]:
    """By position, as far as both have seen the same tokens."""
    pairs = enumerate(zip(first["text"], second["text"], strict=False))
    same = next((at for at, (one, other) in pairs if one != other), math.inf)
    return {
        int(at): distance(row, second["rows"][at])
        for at, row in first["rows"].items()
        if at in second["rows"] and int(at) < same and int(at) not in tied
    }


def widest(by_request: dict[int, dict[int, float]], allowed: float) -> Gap:
    """Of the gaps that are too wide, the earliest in its request, since the later ones may follow from it."""
    sizes = [(size, request, at) for request, row in by_request.items() for at, size in row.items()]
    size, request, position = max(sizes, default=(0.0, 0, 0))
    position = min(
        (at for at, other in by_request.get(request, {}).items() if other > allowed), default=position
    )
    return Gap(
        size=size, allowed=allowed, request=request, position=position, rows=len(sizes), layer="", where=""
    )
