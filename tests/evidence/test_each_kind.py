"""For every suite: take any one kind of evidence out of a real pass, and it is a pass no longer."""

import copy
import dataclasses

import pytest

from vllm_harness.errors import HarnessError
from vllm_harness.records.report import Report
from vllm_harness.records.suite_names import SEARCH_SUITES
from vllm_harness.runner.goldens import run_golden_check
from vllm_harness.runner.search import Search
from vllm_harness.strategies.case import _CASE_TYPES
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.runs import run_case
from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.strategies.scheduler.actions import Add, Run
from vllm_harness.strategies.scheduler.case import Trace
from vllm_harness.strategies.speculative.case import RunCase
from vllm_harness.strategies.speculative.corpus import exact_cases, statistical_cases
from vllm_harness.suites import evidence
from vllm_harness.suites.golden.format import Check, Expectation

from ..spine.toy.suite import ToySuite
from ..spine.toy.suite import case as toy_case

# How a worker's facts look when each was not observed: the path to a fact, and its value then.
WITHOUT = {
    "a resolved config": (["settings"], {}),
    "a built engine": (["attention"], None),
    "a finished request": (["finished_requests"], {}),
    "an end to each kind of request that was sent": (["sent_requests", "image"], 1),
    "a log of the kernels' faults": (["kernel_faults"], None),
    "a comparison with transformers": (["gaps", "reference", "rows"], 0),
    "a comparison with the reference": (["faults"], None),
    "a step of the scheduler for its requests": (["counts", "steps"], 0),
    "a token that was compared with transformers": (["requests"], []),
    "a verified draft": (["rows"], None),
    "a sampled token": (["transitions"], []),
}


def first(session, suite, wanted):
    return next(filter(wanted, session.suite(suite).check_cases()))


CASES = {
    "config": lambda _: run_case(EngineCase(), "dense"),
    "models": lambda session: first(session, "models", lambda case: case.upto == "run"),
    "kernels": lambda _: KernelCase("decode"),
    "kernels operator": lambda session: first(session, "kernels", lambda case: case.TYPE == "operator"),
    "scheduler": lambda _: Trace(steps=(Add(0, (Run(3),)),)),
    "speculative": lambda _: RunCase(),
    "speculative verify": lambda _: next(exact_cases("standard")),
    "speculative distribution": lambda _: list(statistical_cases("standard"))[-1],
}


def without(outcome, what):
    (*path, last), value = WITHOUT[what]
    table = facts = copy.deepcopy(outcome.facts)
    for key in path:
        table = table[key]
    table.pop(last) if value is None else table.update({last: value})
    return dataclasses.replace(outcome, facts=facts)


def exit_status(session, case):
    search = Search(session, case.SUITE, report := Report("check", {}))
    try:
        search.triage.process(search.run([case]))
        search.finish(whole=False)
    except HarnessError:
        return 2
    return report.exit_status


@pytest.mark.parametrize("name", CASES)
def test_a_pass_needs_each_kind_of_its_evidence(pinned, monkeypatch, name):
    case = CASES[name](pinned)
    whole, run = pinned.run(case), pinned.run
    expects_a_start = Check("it starts", case=case, expect=Expectation(verdict="accepted"))

    def answer(outcome):
        monkeypatch.setattr(
            pinned, "run", lambda other, **how: outcome if other == case else run(other, **how)
        )

    answer(whole)
    assert (exit_status(pinned, case), run_golden_check(pinned, expects_a_start).status) == (0, "holds")
    assert evidence.evidence_for(case)
    for what in evidence.evidence_for(case):
        answer(without(whole, what))
        assert exit_status(pinned, case) in (1, 2), what
        assert run_golden_check(pinned, expects_a_start).status == "unsupported", what


def test_every_suite_and_every_type_of_case_is_accounted_for():
    assert {name.split()[0] for name in CASES} == set(SEARCH_SUITES)
    on_no_worker = {"test", "fix"}
    assert set(_CASE_TYPES) == {"engine", "model", *on_no_worker, *evidence._OF_TYPE}


def test_a_case_with_no_evidence_beside_good_ones_is_exit_2(on_toy, toy, monkeypatch):
    monkeypatch.setattr(ToySuite, "fixed", [toy_case(size=1), toy_case(blind=True)])
    result = on_toy("check", "--vllm", toy.name, "--only", "config", "--known", "none")
    assert (result.status, "there is no evidence of a resolved config" in result.out) == (2, True)
