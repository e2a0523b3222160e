"""The sampler's oracles, on a release that has its bugs and on one that does not."""

import dataclasses

import pytest

from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Trial
from vllm_harness.runner.session import Session
from vllm_harness.strategies.speculative.case import RunCase
from vllm_harness.strategies.speculative.corpus import control_case, exact_cases
from vllm_harness.strategies.speculative.sampler_cases import DistributionCase, DraftRow, VerifyCase
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.suites.speculative.oracles import sampler
from vllm_harness.suites.speculative.plan import SpeculativeSuite
from vllm_harness.targets.resolve import resolve_target

PLACEHOLDERS = (DraftRow(("best",), placeholders=2, temperature=1.0),)


@pytest.fixture(scope="module")
def old():
    with Session(resolve_target("0.26.0"), jobs=1) as session:
        yield session


@pytest.mark.parametrize("mode", ["standard", "block"])
def test_the_pinned_kernels_are_exact_and_unbiased(pinned, mode):
    drawn = DistributionCase(mode, probabilistic=True, vocab=1025, placeholders=1, length=2, samples=60)
    for case in (*exact_cases(mode), drawn):
        trial, violations = pinned.examine("speculative", case)
        assert (trial.outcome.verdict, violations) == ("accepted", [])


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("case", "words"),
    [
        (VerifyCase("block", True, rows=PLACEHOLDERS, regime="certain"), "differs from greedy decoding"),
        (VerifyCase("block", True, rows=PLACEHOLDERS, regime="masked"), "outside the vocabulary, or at -inf"),
        (DistributionCase("block", True, placeholders=2, samples=20), "outside the vocabulary, or at -inf"),
    ],
)
def test_an_old_release_accepts_placeholders(old, case, words):
    [violation] = old.judge("speculative", case)
    assert words in violation.message


@pytest.mark.vllm
def test_an_old_release_has_no_run_stage(old):
    assert old.run(RunCase()).verdict == "unsupported"
    suite = old.suite("speculative")
    assert not any(isinstance(case, RunCase) for case in suite.check_cases())
    assert any("NOT EXERCISED" in line and "0.34.0" in line for line in suite.notes()["lines"])


def test_a_lossy_mode_is_a_control_and_no_finding(pinned):
    trial, violations = pinned.examine(
        "speculative", DistributionCase("synthetic", probabilistic=True, samples=120)
    )
    assert violations == []
    assert "does not follow" in next(sampler.output_is_unbiased(trial)).message
    as_if_lossless = dataclasses.replace(trial, case=dataclasses.replace(trial.case, mode="standard"))
    assert "wrong rate" in next(sampler.accepts_as_often_as_it_can(as_if_lossless)).message


def test_a_control_that_shows_no_bias_is_a_problem(pinned):
    suite = SpeculativeSuite(SuiteOptions(), pinned.run)
    facts = {"transitions": [[60, 150, 90]], "strays": 0, "first_drafts_accepted": 210}
    unbiased = Outcome("accepted", "run", facts=facts)
    suite.observe(Trial(control_case("fly"), unbiased, pinned.run))
    assert ["missed the bias of fly" in problem for problem in suite.problems()] == [True]
