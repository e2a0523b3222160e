"""Measures how far an answer is from the reference, and how far it may be."""

from __future__ import annotations

import itertools
import statistics

import torch

from vllm_harness.inside.engine.values.precision import FACTOR
from vllm_harness.inside.engine.values.reference import Expected
from vllm_harness.records.facts.values import NOT_FINITE, Answer, Row, distance

_FINEST_STEP = 1e-5  # sums in float32 differ by about as much, with their order


def tolerance_for(expected: list[Expected], dtype: torch.dtype) -> float:
    """A few rows may all be lucky, so it is never less than the rounding of the result itself."""
    errors: list[float] = [error for item in expected for error in item.error[~item.tied].tolist()]
    step: float = max(torch.finfo(dtype).eps, _FINEST_STEP)
    return FACTOR * max([*errors, step * max(float(item.rows.amax(1).abs().max()) for item in expected)])


def errors_of(answer: Answer, expected: Expected) -> dict[int, float]:
    def error(at: int, row: Row) -> float:
        if None in row.values() or not all(0 <= int(key) < expected.rows.shape[1] for key in row):
            return NOT_FINITE
        wanted = expected.rows[at]
        listed = dict(zip(row, wanted[list(map(int, row))].tolist(), strict=True))
        # The reference's favourite must be listed too, unless the row is only the start of a vector.
        best = {str(int(wanted.argmax())): float(wanted.max())} if wanted.max() <= 0 else {}
        return min(NOT_FINITE, distance(row, {**listed, **best}))

    return {int(at): error(int(at), row) for at, row in answer["rows"].items() if not expected.tied[int(at)]}


def regrets_of(answer: Answer) -> dict[int, float]:
    """How far below the best each greedy token was, by vLLM's own account."""
    regrets = {}
    for at, row in answer["rows"].items():
        known = {key: value for key, value in row.items() if value is not None}
        chosen = known.get(str(answer["text"][int(at) + 1]))
        regrets[int(at)] = NOT_FINITE if chosen is None else max(known.values()) - chosen
    return regrets


def half_of_unrelated(answers: list[Answer]) -> float:
    """With no reference to measure, only this is sure: rounding does not make a text look like another."""
    rows = [row for answer in answers for row in answer["rows"].values()]
    apart = [size for pair in itertools.pairwise(rows) if (size := distance(*pair)) < NOT_FINITE]
    return statistics.median(apart) / 2 if apart else NOT_FINITE / 2
