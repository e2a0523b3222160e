"""Holds a target against the table of touchpoints."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from vllm_harness.inside.touchpoints.lookup import Source
from vllm_harness.inside.touchpoints.table import touchpoints
from vllm_harness.records.touchpoints import Touchpoint

Release = tuple[int, ...]
_MOST_NAMED = 6


def missing_touchpoints(package: Path, cache: Path | None = None) -> list[Touchpoint]:
    """Return those that the target lacks, and that its age does not excuse.

    Its age is judged by what it has, since a checkout has no true version. A target that is between two
    releases may lack what the later one adds, and also what it removes.
    """
    source = Source(package, cache)
    present = {item: source.has(item.module, item.path) for item in touchpoints()}
    reached: Release = ()  # the last release of whose changes the target has at least half
    begun: Release = ()  # the last of whose additions it has any
    for release in sorted({_numbers(text) for item in present for text in (item.since, item.until)} - {()}):
        added = [present[item] for item in present if _numbers(item.since) == release and not item.until]
        removed = [
            not present[item]
            for item in present
            if _numbers(item.until) == release and _numbers(item.since) <= reached
        ]
        if 2 * sum(added + removed) >= len(added + removed) > 0:
            reached = release
        begun = release if any(added) else begun
    return [
        item
        for item, is_there in present.items()
        if not is_there
        and _numbers(item.since) <= reached
        and not (item.until and _numbers(item.until) <= begun)
    ]


def lack(missing: Iterable[Touchpoint], parts: Collection[str]) -> str:
    """Return why a case with these parts cannot be trusted on the target. Empty if it can."""
    return told([item for item in missing if any(part in parts for part in item.parts)])


def told(missing: Sequence[Touchpoint]) -> str:
    if not (names := list(dict.fromkeys(item.name for item in missing))):
        return ""
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return (
        f"the harness relies on {', '.join(names[:_MOST_NAMED])}{more}, which the target lacks; "
        "`vllm-harness doctor` says more"
    )


def _numbers(release: str) -> Release:
    return tuple(int(part) for part in release.split(".") if part)
