"""A suite for the toy target. As a script, this is `vllm-harness` with the toy in place of every suite."""

import os
import random
from string import ascii_lowercase
from typing import ClassVar

from vllm_harness.cli.main import main
from vllm_harness.commands import fuzz
from vllm_harness.files.known import ExpectedGap
from vllm_harness.records.finding import Violation
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.runner import session
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.suites.base import Suite

SLOTS = [first + second for first in ascii_lowercase for second in ascii_lowercase]


def case(**options):
    return EngineCase(options=options, upto="config")


def crash(trial):
    if trial.outcome.verdict == "crashed":
        yield Violation.at("crash", trial.outcome.error, trial.outcome.message)


def mismatch(trial):
    if trial.outcome.facts.get("wrong"):
        yield Violation("mismatch", "vllm/engine.py:start", "wrong", "wrong output", by_features=True)


class ToySuite(Suite):
    FIRST_ROUNDS = 1
    IS_DIVISIBLE = True
    fixed: ClassVar = [
        case(size=size, seconds=float(os.environ.get("TOY_SECONDS", 0.002))) for size in range(70, 100)
    ]
    rounds = None  # without end
    hang_seconds = 30

    def __init__(self, options, run):
        super().__init__(options, run)
        self.observed = []

    def worker(self, case):
        return WorkerSpec(
            "toy_handler:ToyHandler",
            (("log", os.environ.get("TOY_LOG", "")), ("gpu", getattr(case, "gpu", ""))),
        )

    def timeout(self, case):
        return self.hang_seconds

    def oracles(self, case):
        return crash, mismatch

    def check_cases(self):
        return self.fixed

    def first_round(self, number):
        return self.fixed

    def expected_gaps(self):
        return [ExpectedGap("the toy has no such part", "planted", needs=("expected=true",))]

    def fuzz_cases(self, seed, round_number):
        if self.rounds is not None and round_number + 1 >= self.rounds:
            return []
        chance, odds = random.Random(seed), float(os.environ.get("TOY_DEFECT_ODDS", "0"))
        cases = [
            case(size=chance.randrange(60), salt=chance.getrandbits(40), seconds=0.01) for _ in range(10)
        ]
        return [
            item.with_options({"slot": chance.choice(SLOTS)}) if chance.random() < odds else item
            for item in cases
        ]

    def observe(self, trial):
        self.observed.append((trial.case, trial.outcome.verdict))

    def notes(self):
        fired = any(verdict == "refused" for _, verdict in self.observed)
        guards = [{"file": "vllm/engine.py", "line": 1, "fired": fired}]
        return {"guards": guards, "observed": len(self.observed), "lines": ["a toy"]}


def suite_class(name):
    return type("NamedToySuite", (ToySuite,), {"NAME": name})


if __name__ == "__main__":
    session.suite_class = suite_class
    fuzz._CHECKPOINT_SECONDS = 0.02  # so that a kill at a random moment may well meet a write
    main()
