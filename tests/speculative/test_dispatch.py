"""Dispatch, on real vLLM with a faulty list of methods. One plugin, so that all share a worker."""

from pathlib import Path

import pytest

from vllm_harness.strategies.speculative.case import DRAFT_LENGTH
from vllm_harness.strategies.speculative.dispatch import VARIED, spelling_cases
from vllm_harness.strategies.speculative.method_setups import MethodSetup

PLUGINS = (str(Path(__file__).with_name("faulty_dispatch.py")),)


def setup(name, like=None):
    return MethodSetup(name, name if like is None else like, plugins=PLUGINS)


def spelled(method, setting):
    return next(case for case in spelling_cases(setup(method)) if case.draft_config[VARIED] == setting)


ONE_DRAFT_RANK = {"tensor-parallel-size": 2, "speculative-config.draft_tensor_parallel_size": 1}


@pytest.mark.parametrize(
    ("case", "kind", "words"),
    [
        (setup("hollow", "").engine_case(), "fail-open", "has no speculator"),
        (setup("borrower", "ngram").engine_case(), "fail-open", "another method's speculator: NgramGPU"),
        (setup("suffix").engine_case(), "inconsistent", "has a speculator, and is refused"),
        (setup("brittle", "ngram").engine_case({DRAFT_LENGTH: 3}), "crash", "IndexError"),
        (setup("dspark").engine_case(ONE_DRAFT_RANK), "inconsistent", "dbo_schedule, which vLLM itself set"),
        (
            spelled("eagle3", "eagle_config.eagle_aux_hidden_state_layer_ids"),
            "ignored-option",
            "eagle3 ignores",
        ),
    ],
    ids=["missing", "borrowed", "refused", "crash", "own default", "ignored setting"],
)
def test_dispatch_reports(pinned, case, kind, words):
    [violation] = pinned.judge("speculative", case)
    assert violation.kind == kind
    assert words in violation.message


@pytest.mark.parametrize(
    ("case", "verdict"),
    [
        (setup("brittle", "ngram").engine_case(), "accepted"),
        (setup("eagle3").engine_case(ONE_DRAFT_RANK), "accepted"),
        (setup("eagle").engine_case({"speculative-config.parallel_drafting": True}), "refused"),
        (setup("dfly", "eagle").engine_case(), "refused"),
        (spelled("eagle3", "eagle_aux_hidden_state_layer_ids"), "accepted"),
        (spelled("eagle3", "norm_before_residual"), "accepted"),
    ],
    ids=[
        "new method",
        "shared speculator",
        "refused option",
        "no speculator",
        "setting",
        "setting as a method",
    ],
)
def test_dispatch_is_quiet(pinned, case, verdict):
    trial, violations = pinned.examine("speculative", case)
    assert (trial.outcome.verdict, violations) == (verdict, [])
