"""The order and the groups in which every format tells of findings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from vllm_harness.records.finding import Finding, worst_first

_TITLES = {"wrong-output": "Wrong output", "outage": "Outages", "rough-edge": "Rough edges"}
_UNREACHABLE = "Not reachable through vLLM, and so not counted as defects"


def groups(findings: Iterable[Finding]) -> Iterator[tuple[str, list[Finding]]]:
    """By severity, the worst first, each with its title."""
    titled: dict[str, list[Finding]] = {}
    for finding in worst_first(findings):
        title = _TITLES[str(finding.severity)] if finding.reachable else _UNREACHABLE
        titled.setdefault(title, []).append(finding)
    yield from ((f"{title} ({len(members)})", members) for title, members in titled.items())


def is_minor(finding: Finding) -> bool:
    """These are folded into one table, after the others."""
    return finding.severity == "rough-edge" or not finding.reachable
