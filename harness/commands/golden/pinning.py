"""Turns a fix into a golden, and into a test for its pull request. Both are proved on the two sides."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from vllm_harness.commands.gate.gate import Gate
from vllm_harness.commands.golden.adding import check_for, proof_for
from vllm_harness.commands.golden.exporting import export_golden
from vllm_harness.errors import HarnessError
from vllm_harness.files.known import NOTHING_KNOWN
from vllm_harness.records.change import Change, changes_of
from vllm_harness.records.events import ChangeConfirmed, Event, Listener, PhaseStarted
from vllm_harness.records.report import Report
from vllm_harness.records.suite_names import SEARCH_SUITES
from vllm_harness.records.testing import PytestJob, PytestResult
from vllm_harness.reports.text import clipped
from vllm_harness.runner.comparing.pair import Pair
from vllm_harness.runner.goldens import run_golden_check
from vllm_harness.runner.loop import Budget
from vllm_harness.strategies.gpus import DEFAULT_GPU
from vllm_harness.suites.golden.format import Check, Golden, Proof
from vllm_harness.suites.tests.oracles import error_of
from vllm_harness.targets.releases import Say
from vllm_harness.targets.target import Target
from vllm_harness.workers.pytest_server import PytestServer

_FEW_FILES = 10  # whatever a change of so few does is taken to be the fix
_MOST_CHECKS = 3
_LINGER_SECONDS = 3  # after the first change, for others of the same fix
_COMMON_WORDS = {"fix", "refuses", "refused", "refusal", "needs", "with", "the", "not", "for", "and", "test"}


@dataclasses.dataclass(frozen=True)
class Pinned:
    changes: list[Change]
    checks: list[Check]
    proof: Proof


def pin_fix(pair: Pair, name: str, seconds: float, listener: Listener) -> Pinned:
    """In a large change, the words of `name` say which of its effects is meant."""
    edits, budget = pair.edits, Budget(seconds)
    words = set(re.findall("[a-z0-9]{3,}", name.lower())) - _COMMON_WORDS
    is_small = len(edits.files) <= _FEW_FILES
    if not is_small:
        edits.words = frozenset(word for word in edits.words if _shared(words, word) > len(words) / 2)

    def watch(event: Event) -> None:
        listener(event)
        if isinstance(event, ChangeConfirmed) and (
            is_small or _shared(words, event.summary) > len(words) / 2
        ):
            budget.ends = min(budget.ends, time.monotonic() + _LINGER_SECONDS)

    suites = [suite for suite in SEARCH_SUITES if suite == "config" or (is_small and _claims(pair, suite))]
    report = Gate(pair, Report("diff", pair.head.target.to_json()), NOTHING_KNOWN, watch, budget, {}).run(
        suites, seed=0
    )
    found = [change for change in changes_of(report) if change.is_open]
    scores = {change.id: _shared(words, f"{change.summary} {change.case.describe()}") for change in found}
    best = max(scores.values(), default=0)
    meant = [change for change in found if is_small or (scores[change.id] == best and best > len(words) / 2)]
    listener(PhaseStarted("golden", "proving it on both sides"))
    proved = [
        change for change in sorted(meant, key=lambda change: -scores[change.id]) if _is_proved(pair, change)
    ]
    if not (proved := proved[:_MOST_CHECKS]):
        raise HarnessError(_why_not(found, meant, name))
    sides = {"base": pair.base.target.name, "head": pair.head.target.name}
    return Pinned(
        proved, [check_for(change, "head") for change in proved], proof_for(proved[0], "head", sides)
    )


def _claims(pair: Pair, suite: str) -> bool:
    return any(map(pair.head.suite(suite).claims, pair.edits.files))


def _shared(words: set[str], text: str) -> int:
    return sum(word in text.lower() for word in words)


def _is_proved(pair: Pair, change: Change) -> bool:
    with contextlib.suppress(HarnessError):  # no golden can expect what the head does
        check = check_for(change, "head")
        return tuple(pair.on_both(lambda side: run_golden_check(side, check).status)) == ("fails", "holds")
    return False


def _why_not(found: Sequence[Change], meant: Sequence[Change], name: str) -> str:
    listed = "".join(f"\n  {change.kind}: {clipped(change.summary, 140)}" for change in (meant or found)[:10])
    if meant:
        return f"no golden can hold on the head and fail on the base for what changed:{listed}"
    if found:
        return f"no change is about {name!r}; take the name's words from the one that you mean:{listed}"
    return "no case tells the two sides apart; raise --budget, or write the golden by hand"


def proved_test(golden: Golden, pinned: Pinned, base: Target, head: Target, say: Say) -> str:
    """Return the shortest form of the golden's test that fails on the base and passes on the head."""
    errors = {change.head.exception for change in pinned.changes}
    error = errors.pop() if len(errors) == 1 else ""
    forms = dict.fromkeys(
        export_golden(golden, is_bare=is_bare, error=error).text for is_bare in (True, False)
    )
    files = {f"tests/test_form_{number}.py": text for number, text in enumerate(forms)}
    contents = {name: text.encode() for name, text in files.items()}
    say("Running the test on both sides, on the software GPU")
    with contextlib.ExitStack() as stack:
        hub = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vllm-harness-")))
        servers = [
            stack.enter_context(contextlib.closing(PytestServer(side, contents, None, DEFAULT_GPU, hub, say)))
            for side in (base, head)
        ]
        for name, text in files.items():
            before, after = (_results(server, name, text) for server in servers)
            if (
                after
                and all(item.outcome == "passed" for item in after)
                and any(map(_fails_by_itself, before))
            ):
                return text
    shown = next((item for item in after if item.outcome != "passed"), None)
    why = f"on the head it is {shown.outcome}: {error_of(shown)}" if shown else "it does not fail on the base"
    raise HarnessError(f"wrote {golden.path}, but no test, since {why}")


def _results(server: PytestServer, file: str, text: str) -> list[PytestResult]:
    results: list[PytestResult] = []
    tests = tuple(f"{file}::{name}" for name in re.findall(r"(?m)^def (test_\w+)", text))
    server.run(PytestJob(file, tests, 600), lambda _test: None, results.append)
    return results


def _fails_by_itself(result: PytestResult) -> bool:
    """A file that cannot be imported fails for the wrong reason."""
    return result.outcome == "failed" and "::" in result.test
