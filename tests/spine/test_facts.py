"""An oracle never goes quiet for want of a fact."""

import pytest

from vllm_harness.errors import HarnessError
from vllm_harness.records.outcome import ErrorSite, Outcome
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.strategies.speculative.case import METHOD, RunCase
from vllm_harness.strategies.speculative.sampler_cases import DistributionCase, VerifyCase
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.suites.registry import suite_class

FIT = {"draws": 0, "log_ratios": {}}
REQUEST = {"greedy": True, "tokens": [5], "finished": True, "limit": 1, "stop_token": None}
REQUEST |= {"best": [5], "leads": [1.0], "shortfalls": [0.0]}
RUN = {"requests": [REQUEST], "output_likelihoods": FIT, "seen": {}, "where": "a.py:B", "near_tie": 0.1}
RUN |= {"outputs": [], "with_features": 0, "breaches": []}
LISTS = "logit_gaps acceptances stray_tokens foreign_blocks position_offsets step_offsets"
DRAFTING = RunCase(options={METHOD: "eagle"})
# As workers write them, and not made from the records: users read these keys too.
SOUND = {
    "kernel": (KernelCase("unified"), {"error": 0.0, "allowance": 0.1, "faults": {}}),
    "plain run": (RunCase(), RUN),
    "drafting run": (DRAFTING, RUN | {"draft_likelihoods": FIT} | {name: [] for name in LISTS.split()}),
    "verify": (
        VerifyCase(),
        {"rows": [{"drafts": [1], "emitted": [1, 2], "best": [1, 2], "possible": [True, True]}]},
    ),
    "distribution": (
        DistributionCase(),
        {"transitions": [[100, 600, 300]], "strays": 0, "first_drafts_accepted": 100},
    ),
}


def accepted(case, facts):
    return Outcome("accepted", "run", chosen={"speculator": "B"} if case is DRAFTING else {}, facts=facts)


def judge(case, outcome):
    suite = suite_class(case.SUITE)(SuiteOptions(), run=None)
    violations = [item for oracle in suite.oracles(case) for item in oracle(Trial(case, outcome, None))]
    return [violation.signature for violation in violations]


@pytest.mark.parametrize("kind", SOUND)
def test_whole_facts_pass_and_each_missing_one_is_an_error(kind):
    case, facts = SOUND[kind]
    assert judge(case, accepted(case, facts)) == []
    for name in facts:
        misspelt = {key.upper() if key == name else key: value for key, value in facts.items()}
        with pytest.raises(HarnessError, match=f"lacks the facts {name}$"):
            judge(case, accepted(case, misspelt))


@pytest.mark.parametrize("kind", SOUND)
def test_a_case_that_did_not_end_needs_no_facts(kind):
    case, _ = SOUND[kind]
    assert judge(case, Outcome("crashed", "run", error=ErrorSite("KeyError", template="tile"))) == ["tile"]


def test_a_refused_run_needs_none_and_a_stalled_one_none_of_its_drafter():
    assert judge(DRAFTING, Outcome("refused", "build", error=ErrorSite("ValueError"))) == []
    stalled = RUN | {"requests": [REQUEST | {"finished": False}]}
    assert judge(DRAFTING, accepted(DRAFTING, stalled)) == ["stall"]


def test_a_fault_of_a_users_kernel_needs_its_declaration():
    case, facts = KernelCase("mine.py:kernel"), {"error": 1.0, "allowance": 0.1, "faults": {"inputs": "it"}}
    with pytest.raises(HarnessError, match="lacks the facts declared"):
        judge(case, accepted(case, facts))
