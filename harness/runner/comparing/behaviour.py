"""What one target did with one case, with all that depends on the process or the machine taken out."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass

from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Trial, always
from vllm_harness.runner.comparing.outputs import results_of
from vllm_harness.runner.session import Session
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.plain import Json
from vllm_harness.strategies.scheduler.case import Trace
from vllm_harness.suites.evidence import backed_by_evidence

# A value of an outcome, such as ("chosen", "backend") or ("settings", "cache_config.block_size").
Place = tuple[str, str]

_BUILD_FACTS = ("captured", "attention", "weight_bytes", "breakable_graphs")
_TRACE_FACTS = ("blocks", "counts")
_LOCAL = re.compile(
    r"/\S*?/(?:vllm-harness-\w{8}|overlays/\w+|site-packages)(?=/|\b)|0x[0-9a-f]{6,}"
    r"|/torch_compile_cache/[\w/]+"  # which is named after a digest of the source
)


@dataclass(frozen=True)
class Behaviour:
    trial: Trial[Case]
    violations: tuple[Violation, ...] = ()

    @property
    def outcome(self) -> Outcome:
        return self.trial.outcome

    def tables(self) -> dict[str, Mapping[str, Json]]:
        facts = self.outcome.facts
        compared = _TRACE_FACTS if isinstance(self.trial.case, Trace) else _BUILD_FACTS
        return {
            "chosen": self.outcome.chosen,
            "facts": {name: facts[name] for name in compared if name in facts},
            "settings": facts.get("settings", {}),
        }

    def value(self, place: Place) -> Json:
        """None for what is not there. A section of settings that is there is "set"."""
        table, name = self.tables()[place[0]], place[1]
        if name in table:
            return table[name]
        return "set" if any(key.startswith(f"{name}.") for key in table) else None


def observe(session: Session, case: Case, *, fresh: bool = False, judged: bool = True) -> Behaviour:
    """Run a case. If it computes values, and is to be `judged`, the oracles say what they make of those."""
    if not judged or (isinstance(case, EngineCase) and case.upto != "run"):
        outcome = session.run(case, fresh=fresh)
        # Output can be compared with the other side's, though it has no reference.
        return Behaviour(
            Trial(case, outcome if results_of(outcome) else backed_by_evidence(case, outcome), session.run)
        )
    # An engine's other faults show in its verdict and its settings.
    wanted = _is_about_values if isinstance(case, EngineCase) else always
    trial, violations = session.examine(case.SUITE, case, fresh=fresh, wanted=wanted)
    if trial.outcome.verdict == "unsupported" and results_of(trial.outcome):
        trial = dataclasses.replace(
            trial, outcome=dataclasses.replace(trial.outcome, verdict="accepted", message="")
        )
    return Behaviour(trial, tuple(filter(wanted, violations)))


def _is_about_values(violation: Violation) -> bool:
    return violation.kind == "mismatch" or violation.severity == "wrong-output"


def portable(text: str) -> str:
    """Without the folders and addresses that differ from one worker to the next."""
    return _LOCAL.sub("", text)


def changed_places(base: Behaviour, head: Behaviour) -> list[Place]:
    """A setting that only one side has is no change: nobody can have relied on it."""
    places: list[Place] = []
    for (table, old), new in zip(base.tables().items(), head.tables().values(), strict=True):
        if old == new:
            continue
        names = [
            name
            for name, value in old.items()
            if name in new and value != new[name] and portable(repr(value)) != portable(repr(new[name]))
        ]
        lone = old.keys() ^ new.keys()
        sections = {name.rpartition(".")[0] for name in lone}
        names += [name for name in lone if table == "chosen" or name in sections]
        places += [(table, name) for name in sorted(names)]
    return places
