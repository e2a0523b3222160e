"""An error that comes from a stand-in of ours, or from a borrowed binary, is no finding."""

import pytest
import torch

from vllm_harness.commands.check import run_check
from vllm_harness.files.known import KnownList, built_in_list, read_known
from vllm_harness.gpu.ranks.fake_groups import all_gather
from vllm_harness.inside import borrowed
from vllm_harness.inside.handler import Handler
from vllm_harness.inside.stand_in_errors import failed_stand_in
from vllm_harness.kernels.adapters.backend_parts import StandIn
from vllm_harness.records.events import ignore
from vllm_harness.records.report import Report
from vllm_harness.runner.triage import Triage

EDITS = {
    "vllm/v1/engine/core.py": (
        "self.scheduler: SchedulerInterface = ",
        "self.model_executor.brand_new; self.scheduler = ",
    )
}


def error_of(job):
    with pytest.raises(Exception) as caught:
        job()
    return caught.value


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (lambda: StandIn().use_mm_prefix, "StandIn has no use_mm_prefix"),
        (lambda: all_gather([], None, priority=1), "unexpected keyword argument 'priority'"),
        (lambda: Handler({}), "abstract class Handler"),
    ],
)
def test_what_a_stand_in_lacks_is_ours(job, words):
    assert words in failed_stand_in(error_of(job))


@pytest.mark.parametrize("job", [lambda: [].use_mm_prefix, lambda: error_of(), lambda: None + 1])
def test_other_errors_are_not(job):
    assert failed_stand_in(error_of(job)) == ""


def test_a_known_finding_is_not_fixed_by_a_failing_stand_in(planted):
    entry = next(item for item in read_known(built_in_list()).finding if item.suite == "scheduler")
    report = Report("check", {})
    assert Triage(planted, "scheduler", report, ignore, [entry]).replay_known() == []
    assert (report.fixed, "our stand-in ShadowExecutor has no brand_new" in report.remarks[0]) == ([], True)
    checked = run_check(planted, ["scheduler"], known=KnownList())
    assert (checked.findings, checked.exit_status) == ([], 2)


@pytest.fixture(scope="module")
def binary():
    library = torch.library.Library("_C_lent", "DEF")
    library.define("scale(Tensor! out, int factor) -> ()")
    yield torch.ops._C_lent
    library._destroy()


SAME, WIDER = "scale(Tensor! out, int factor) -> ()", "scale(Tensor! out, int factor, bool pdl) -> ()"


@pytest.mark.parametrize(
    ("declared", "is_ours"),
    [({"scale": [WIDER]}, True), ({}, True), ({"scale": [SAME]}, False), (None, False)],
)
def test_a_call_that_only_the_borrowed_binary_refuses_is_unsupported(monkeypatch, binary, declared, is_ours):
    monkeypatch.setattr(borrowed, "DECLARED", declared)
    advice = borrowed.misfit(error_of(lambda: binary.scale(torch.ones(1), 2, True)))
    assert ("other arguments for _C_lent::scale; build the tree" in advice) == is_ours == bool(advice)


@pytest.mark.parametrize(("declared", "is_ours"), [({"shift": []}, True), ({"scale": [SAME]}, False)])
def test_so_is_an_operator_that_only_the_tree_has(monkeypatch, binary, declared, is_ours):
    monkeypatch.setattr(borrowed, "DECLARED", declared)
    assert bool(borrowed.misfit(error_of(lambda: binary.shift))) == is_ours
