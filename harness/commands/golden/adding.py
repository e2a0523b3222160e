"""Makes a golden of a finding, a change or the result of `try`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import tomli_w

from vllm_harness.errors import HarnessError
from vllm_harness.files.reading import FORMAT, TOML_NULL
from vllm_harness.files.saved import Saved, Tried
from vllm_harness.files.writing import write_atomically
from vllm_harness.records.change import Change, Side
from vllm_harness.records.finding import Finding
from vllm_harness.records.outcome import Outcome
from vllm_harness.reports.text import clipped, printable
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.plain import Json, to_plain
from vllm_harness.suites.golden.format import Check, Expectation, Proof
from vllm_harness.suites.golden.oracles import differences

Right = Literal["base", "head"]  # the side of a change whose behaviour is to be kept

_PLAIN_WORDS = re.compile(r"(?<![\w/.-])[A-Za-z_-]+(?: [A-Za-z_-]+(?![\w/-])){0,7}")


def name_for(saved: Saved) -> str:
    if isinstance(saved, Tried):
        return "-".join(re.findall("[a-z0-9]+", saved.case.describe().lower()))[:60].rstrip("-")
    return saved.id


def check_for(saved: Saved, right: Right) -> Check:
    title = clipped(saved.case.describe(), 100)
    if isinstance(saved, Finding):
        if saved.suite == "golden":
            raise HarnessError(f"{saved.id} comes from the golden {saved.where!r}, which exists already")
        # How vLLM will mend it is not known, so any behaviour that the oracles accept is right.
        suite = None if saved.suite == saved.case.SUITE else saved.suite
        return Check(title, saved.case, Expectation(clean=True), suite=suite)
    if isinstance(saved, Tried):
        outcome = saved.outcome
        side = Side(outcome.verdict, outcome.stage, outcome.message, chosen=outcome.chosen)
    else:
        side = getattr(saved, right)
    if side.faults or side.verdict in ("crashed", "unsupported"):
        hint = "; to keep the other side, pass --expect" if isinstance(saved, Change) else ""
        state = "wrong" if side.faults else side.verdict
        raise HarnessError(f"{saved.id} is {state} there, which no golden should expect{hint}")
    if isinstance(saved, Change) and saved.kind == "output":
        raise HarnessError(
            f"{saved.id} is a change of exact output, which depends on the machine; no golden can hold it"
        )
    if side.verdict == "refused":
        return Check(title, saved.case, Expectation("refused", side.stage, message=_key_words(side.message)))
    clean = not isinstance(saved.case, EngineCase) or (isinstance(saved, Change) and saved.kind == "result")
    return Check(
        title, saved.case, Expectation("accepted", chosen=side.chosen, facts=side.facts, clean=clean)
    )


def proof_for(change: Change, right: Right, releases: dict[str, str]) -> Proof:
    """A change is its own proof. `releases` names the target of each side."""
    wrong = "base" if right == "head" else "head"
    side: Side = getattr(change, wrong)
    outcome = Outcome(side.verdict, side.stage, side.message, chosen=side.chosen, facts=side.facts)
    reasons = differences(check_for(change, right).expect, outcome, ()) or side.faults
    if not reasons:
        return Proof()
    return Proof((releases[wrong],), releases[right], re.split(r"[:|\n]", reasons[0])[0])


def write_golden(path: Path, summary: str, checks: Sequence[Check], proof: Proof) -> None:
    if path.exists():
        raise HarnessError(f"{path} exists already; choose another --name, or delete it")
    head = {"format": FORMAT, "summary": printable(summary)}
    head |= {"proof": to_plain(proof)} if proof.bad else {}
    tables = [_check_text(dataclasses.replace(check, title=printable(check.title))) for check in checks]
    write_atomically(path, "\n".join([tomli_w.dumps(head), *tables]))


def summary_for(saved: Saved, right: Right) -> str:
    if isinstance(saved, Finding):
        return f"No {saved.kind} in {saved.where}. It was: {clipped(saved.summary, 300)}"
    side = saved.outcome if isinstance(saved, Tried) else getattr(saved, right)
    values = ", ".join(side.values) if isinstance(side, Side) else ""
    kept = f", with the same {clipped(values, 200)}" if values else ""
    return f"This stays {side.verdict}{kept}: {clipped(saved.case.describe(), 300)}"


def _check_text(check: Check) -> str:
    """Always as [[check]], which the TOML writer would put on one line whenever it fits."""
    return tomli_w.dumps({"check": _without_nulls(to_plain(check))}).replace("[check]", "[[check]]", 1)


def _key_words(message: str) -> tuple[str, ...]:
    """The longest run of words with no number, path or punctuation, since those change for no reason."""
    runs = _PLAIN_WORDS.findall(message.split("\n")[0].split(". ")[0])
    return (max(runs, key=len),) if runs else ()


def _without_nulls(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return TOML_NULL if value is None else value
