"""Compares what two targets computed, bit for bit. The software GPU is deterministic, so any bit counts."""

from __future__ import annotations

import math
from dataclasses import dataclass

from vllm_harness.records.facts.outputs import OUTPUTS, Sketch
from vllm_harness.records.facts.values import NOT_FINITE, distances
from vllm_harness.records.outcome import Outcome

_BIAS = 5.0  # standard deviations by which rounding errors may lean toward or away from zero


@dataclass(frozen=True)
class OutputGap:
    result: str  # the first of the case's results that differs
    size: float  # the widest difference that was seen in it
    first: str  # where the two part: a layer, or else that result
    share: float  # the difference there, as a share of the values
    is_rounding: bool

    def describe(self) -> str:
        size = "not finite" if self.size >= NOT_FINITE else f"{self.size:.2g}" if self.size else "a few bits"
        text = f"{self.result} changed by {size}"
        if self.first != self.result:
            text += f"; the first layer to differ is {self.first}" + f", by {self.share:.2%}" * bool(
                self.share
            )
        return f"{text}; {'rounding could explain it' if self.is_rounding else 'that is more than rounding'}"


def results_of(outcome: Outcome) -> dict[str, str]:
    """Return the digest of each result. A real GPU, which may not repeat itself, gives none."""
    sketches = () if "hardware" in outcome.facts else outcome.facts.get(OUTPUTS, ())
    return {item["name"]: item["digest"] for item in sketches if not item["is_layer"]}


def output_gap(base: Outcome, head: Outcome) -> OutputGap | None:
    if not (results_of(base) and results_of(head)):
        return None
    before: dict[str, Sketch] = {item["name"]: item for item in base.facts[OUTPUTS]}
    pairs = [(before[new["name"]], new) for new in head.facts[OUTPUTS] if new["name"] in before]
    pairs = [(old, new) for old, new in pairs if old["digest"] != new["digest"]]
    if not (result := next((pair for pair in pairs if not pair[1]["is_layer"]), None)):
        return None
    # Layers see other rows if the requests are batched in another way, or once a token differs.
    first = next(pair for pair in pairs if pair is result or len(pair[0]["sample"]) == len(pair[1]["sample"]))
    size = _widest_answer(base, head) or max(map(abs, _errors(*result)), default=0)
    share, leaning = _share_and_leaning(*first)
    is_small = share <= first[0]["step"] and leaning < _BIAS and size <= base.facts.get("tolerance", math.inf)
    return OutputGap(result[1]["name"], size, first[1]["name"], share, is_small and bool(first[0]["step"]))


def _widest_answer(base: Outcome, head: Outcome) -> float:
    answers = zip(base.facts.get("answers", ()), head.facts.get("answers", ()), strict=False)
    return max((size for pair in answers for size in distances(*pair, ()).values()), default=0)


def _errors(old: Sketch, new: Sketch) -> list[float]:
    return [now - was for was, now in zip(old["sample"], new["sample"], strict=False)]


def _share_and_leaning(old: Sketch, new: Sketch) -> tuple[float, float]:
    """Rounding errs as often up as down. A changed scale, however small, moves all values the same way."""
    errors = _errors(old, new)
    outward = [
        error * value > 0 for error, value in zip(errors, old["sample"], strict=False) if error * value
    ]
    leaning = abs(2 * sum(outward) - len(outward)) / math.sqrt(len(outward) or 1)
    return math.hypot(*errors) / (math.hypot(*old["sample"]) or 1), leaning
