"""The order and the groups in which every format tells of findings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from vllm_harness.files.known import KnownFinding
from vllm_harness.records.finding import Finding, worst_first
from vllm_harness.reports.text import plural

# In the order in which they are shown.
TITLES = {
    "wrong-output": "Wrong output",
    "serving": "Dies or hangs while serving",
    "start": "A supported set-up cannot start",
    "outage": "Outages",
    "late-refusal": "An invalid command is refused late",
    "rough-edge": "Rough edges",
    "made-up": "Needs a config that no published model has",
    "unreachable": "No caller in vLLM can reach it",
}


def group_of(severity: str, about: Finding | KnownFinding) -> str:
    """Return the key in TITLES. What no user can reach is kept apart, whatever its severity."""
    if about.made_up or not about.reachable:
        return "made-up" if about.made_up else "unreachable"
    return about.outage if about.outage and severity == "outage" else severity


def groups(findings: Iterable[Finding]) -> Iterator[tuple[str, list[Finding]]]:
    """Yield the worst group first. Each title counts root causes, and findings too if there are more."""
    ranked = worst_first(findings)
    for group, title in TITLES.items():
        if members := [item for item in ranked if group_of(str(item.severity), item) == group]:
            causes = len({item.root_cause or item.id for item in members})
            count = f"{plural(causes, 'cause')}, {len(members)} findings" if causes < len(members) else causes
            yield f"{title} ({count})", members


def is_minor(finding: Finding) -> bool:
    """These are folded into one table, after the others."""
    return finding.severity == "rough-edge" or not finding.reachable
