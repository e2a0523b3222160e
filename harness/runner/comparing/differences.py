"""Compares what two targets did with one case, and names the cause of each difference."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from vllm_harness.inside.statements import guards_of
from vllm_harness.records.change import ChangeKind
from vllm_harness.records.outcome import ErrorSite, Outcome
from vllm_harness.runner.comparing.behaviour import Behaviour, Place, changed_places, portable
from vllm_harness.runner.comparing.outputs import output_gap
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.case import STAGES, EngineCase
from vllm_harness.strategies.gpus import find_gpu
from vllm_harness.targets.target import Target

_NUMBER = re.compile(r"(?<![A-Za-z\d])-?\d[\d.,]*")


@dataclass(frozen=True)
class Difference:
    kind: ChangeKind
    cause: tuple[str, ...]  # it must not change while the case shrinks
    variant: str = ""  # tells apart the causes that end at one place, such as a guard with a list of reasons
    by_features: bool = False  # so do the features of the shrunk case

    @property
    def place(self) -> Place | None:
        return (self.cause[0], self.cause[1]) if self.kind in ("choice", "setting") else None


def differences(base: Behaviour, head: Behaviour, targets: tuple[Target, Target]) -> list[Difference]:
    """Neither side may be `unsupported`."""
    if base.outcome.error or head.outcome.error:
        return list(_of_endings(base.trial.case, base.outcome, head.outcome, targets))
    results = list(_of_results(base, head))
    return [*(results or _of_outputs(base, head)), *_of_values(base, head)]


def wording(outcome: Outcome) -> str:
    """The message without its numbers, among which are line numbers."""
    exception = outcome.error.exception if outcome.error else ""
    return f"{exception}: {' '.join(_NUMBER.sub('#', portable(outcome.message)).split())}"


def _of_endings(
    case: Case, base: Outcome, head: Outcome, targets: tuple[Target, Target]
) -> Iterator[Difference]:
    if (kind := _kind_of_ending(base, head)) is None:
        return
    # A search garbles config.json to reach guards. That new code trips over one says nothing about it.
    if "crashed" in (base.verdict, head.verdict) and isinstance(case, EngineCase) and case.odd_config:
        return
    # A guard that only one side has explains all that it does: what it refuses, and what it refuses sooner.
    for side, outcome, other in (("added", head, targets[0]), ("removed", base, targets[1])):
        if outcome.error and not _has_guard(other, outcome.error) and _ended_first(outcome, base, head):
            yield Difference(kind, (side, outcome.error.where, outcome.error.template))
            return
    sides = {"head": head, "base": base}
    side = next(
        name for name, outcome in sides.items() if outcome.error and _ended_first(outcome, base, head)
    )
    site = sides[side].error
    assert site
    variant = "" if kind == "wording" else _without_own_values(wording(sides[side]), case)
    yield Difference(kind, (side, site.where, site.template if site.statement != "other" else ""), variant)


def _has_guard(target: Target, site: ErrorSite) -> bool:
    """Whether a target has the statement at which the other one stopped. True where that cannot be told."""
    if site.statement == "other":
        return True
    guards = guards_of(str(target.package.parent / site.file))
    return any(
        guard.template == site.template if guard.template else guard.function == site.function
        for guard in guards
    )


def _kind_of_ending(base: Outcome, head: Outcome) -> ChangeKind | None:
    if base.verdict == head.verdict:
        if base.stage != head.stage:
            return "stage"
        return "wording" if wording(base) != wording(head) else None
    if head.verdict == "crashed":
        return "newly-crashes"
    if head.verdict == "accepted":
        return "newly-accepted"
    return "newly-refused" if base.verdict == "accepted" else "no-longer-crashes"


def _ended_first(outcome: Outcome, base: Outcome, head: Outcome) -> bool:
    """True of both sides if they end in one stage. The argument parser comes before all of vLLM's checks."""
    order = (*STAGES, base.stage, head.stage)

    def progress(side: Outcome) -> tuple[int, bool]:
        return order.index(side.stage), not (side.error and side.error.exception == "UsageError")

    return progress(outcome) == min(progress(side) for side in (base, head) if side.error)


def _of_results(base: Behaviour, head: Behaviour) -> Iterator[Difference]:
    for side, own, other in (("broken", head, base), ("mended", base, head)):
        shared = {(violation.kind, violation.signature) for violation in other.violations}
        for violation in own.violations:
            if (violation.kind, violation.signature) not in shared:
                yield Difference("result", (side, *violation.cause[:3]), by_features=violation.by_features)


def _of_outputs(base: Behaviour, head: Behaviour) -> Iterator[Difference]:
    """One cause for each sort of layer at which the two part, or for each kernel."""
    if gap := output_gap(base.outcome, head.outcome):
        first = re.sub(r"^\w+\.\d+\.", "", gap.first)
        size = "rounding" if gap.is_rounding else "real"
        yield Difference("output", (size, first, getattr(base.trial.case, "kernel", "")))


def _of_values(base: Behaviour, head: Behaviour) -> Iterator[Difference]:
    for place in changed_places(base, head):
        old, new = base.value(place), head.value(place)
        variant = _without_own_values(f"{old} -> {new}", base.trial.case) if _is_word(old, new) else ""
        yield Difference("choice" if place[0] == "chosen" else "setting", place, variant)


def _is_word(*values: object) -> bool:
    """Numbers and lists follow from other options, so each pair of them is not a cause of its own."""
    return all(value is None or isinstance(value, bool | str) for value in values)


def _without_own_values(text: str, case: Case) -> str:
    if not isinstance(case, EngineCase):
        return text
    given = [
        *case.options.values(),
        find_gpu(case.gpu).device_name,
        *case.target_json.get("architectures", ()),
    ]
    for word in sorted((value for value in given if isinstance(value, str) and value), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(word)}(?!\w)", "#", text)
    return re.sub(r"models/\w+/", "", text)
