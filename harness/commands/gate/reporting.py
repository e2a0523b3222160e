"""Puts a diff's changes into its report, each saved with a command that compares its case again."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import shlex
from collections.abc import Iterable, Mapping

from vllm_harness.files.cache import cache_folder
from vllm_harness.files.reading import FORMAT
from vllm_harness.files.writing import write_atomically
from vllm_harness.records.change import SET_APART, Change, in_order
from vllm_harness.records.report import Report
from vllm_harness.runner.comparing.pair import Pair


def add_changes(
    report: Report,
    pair: Pair,
    changes: Iterable[Change],
    acknowledged: Mapping[str, str],
    outputs: Mapping[str, bool],
) -> None:
    """`acknowledged` gives the reason for each change that was meant, by its id.

    `outputs` says of each case that computed values whether those are identical on both sides.
    """
    saved = [
        _saved(
            pair,
            dataclasses.replace(
                change, acknowledged=acknowledged.get(change.id, ""), advisory=report.command == "check"
            ),
        )
        for change in in_order(changes)
    ]
    report.extra["changes"] = [change.to_json() for change in saved if change.kind not in SET_APART]
    report.extra["set_apart"] = [change.to_json() for change in saved if change.kind in SET_APART]
    report.extra["outputs"] = [{"compared": len(outputs), "identical": sum(outputs.values())}]
    report.failed = any(change.fails_gate for change in saved)


def _saved(pair: Pair, change: Change) -> Change:
    if change.replay:
        return change
    base, head = pair.base.target, pair.head.target
    digest = hashlib.sha256(f"{base.name} {head.name} {change.case.key()}".encode()).hexdigest()[:6]
    path = cache_folder("findings") / f"{change.id}.{digest}.json"
    words = ["vllm-harness", "diff", base.name, head.name, "--cases", str(path)]
    words += ["--base", lender.name] if (lender := head.base or base.base) else []
    words += ["--device", "cuda"] if pair.head.options.device == "cuda" else []
    words += ["--trust"] if change.case.loads_code() else []
    change = dataclasses.replace(change, replay=shlex.join(words))
    targets = {"target": head.to_json(), "base": base.to_json()}
    document = {"format": FORMAT, **targets, "findings": [], "changes": [change.to_json()]}
    write_atomically(path, json.dumps(document, indent=2) + "\n", durable=False)
    return change
