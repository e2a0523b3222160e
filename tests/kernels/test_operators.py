"""Operator cases, and the checks of compiled launches. Each planted fault needs a size or a switch."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_harness.runner.shrinking import shrink
from vllm_harness.strategies import EngineCase, KernelCase, OperatorCase, operator_cases
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.corpus import largest_steps
from vllm_harness.strategies.operator.case import Rows
from vllm_harness.strategies.operator.specs import OPERATORS
from vllm_harness.strategies.plain import DataError
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.suites.kernels.plan import KernelsSuite

FAULTY = Path(__file__).with_name("faulty_kernels.py")
MAMBA, DELTA = "vllm/model_executor/layers/mamba/ops", "vllm/third_party/flash_linear_attention/ops"
EDITS = {
    "vllm/lora/ops/triton_ops/kernel_utils.py": (
        "ram[:, None].to(tl.int64) * output",
        "ram[:, None] * output",
    ),
    "vllm/model_executor/layers/fused_moe/fused_moe.py": (
        "accumulator += bias[None, :]",
        "accumulator -= bias[None, :]",
    ),
    f"{MAMBA}/mamba_ssm.py": ("tl.maximum(num_accepted - 1, 0)", "tl.minimum(num_accepted - 1, 0)"),
    f"{MAMBA}/causal_conv1d.py": ("stride_x_token = x.stride(1)", "stride_x_token = dim"),
    f"{DELTA}/fused_sigmoid_gating.py": ("i_h = i_hv // (HV // H)", "i_h = i_hv % H"),
}


@pytest.mark.parametrize(
    ("kernel", "changes", "words"),
    [
        ("lora_expand", {"switches": ("far",)}, "a 32-bit overflow in a store through `out_ptr`"),
        ("fused_moe", {"switches": ("bias",)}, "the output is"),
        (
            "mamba_update",
            {"sizes": {"drafts": 1}, "requests": (Rows(2, accepted=2),)},
            "where the reference has",
        ),
        ("conv_prefill", {"switches": ("token_strides",)}, "is nan"),
        ("delta_update", {"sizes": {"groups": 2, "group": 2}}, "where the reference has"),
    ],
    ids=lambda value: value if value in list(OPERATORS) else "",
)
def test_a_reference_is_quiet_until_a_case_reaches_the_fault(planted, kernel, changes, words):
    case = OperatorCase(kernel).but(requests=(Rows(3, 2), Rows(2)))
    trial, violations = planted.examine("kernels", case)
    assert (trial.outcome.verdict, violations) == ("accepted", []), trial.outcome.message
    (violation,) = planted.judge("kernels", case.but(**changes))
    assert words in violation.message


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [("breaks_out", "crash", "cannot compile for H100"), ("races", "out-of-bounds", "a race in a store")],
)
def test_what_the_interpreter_passes_is_a_finding_once_compiled(planted, name, kind, words):
    suite = KernelsSuite(SuiteOptions(kernel=f"{FAULTY}:{name}"), planted.run)
    case = next(case for case in suite.check_cases() if case.compiled)
    (violation,) = planted.judge("kernels", case)
    assert (violation.kind, words in violation.message) == (kind, True)
    trial, violations = planted.examine("kernels", case.but(compiled=False))
    assert (trial.outcome.verdict, violations) == ("accepted", [])


def test_a_sound_kernel_is_still_sound_once_compiled(planted):
    trial, violations = planted.examine("kernels", KernelCase(f"{FAULTY}:sound", compiled=True))
    assert (trial.outcome.verdict, violations) == ("accepted", [])


def test_serving_the_largest_step_shows_the_offset_that_wraps_and_no_other(planted):
    case = next(largest_steps(EngineCase())).without_option("attention-backend")
    violations = planted.judge("config", case)
    assert {violation.where.rpartition(":")[2] for violation in violations} == {"_lora_expand_kernel"}
    assert all("a 32-bit overflow" in violation.message for violation in violations)


@settings(max_examples=60)
@given(st.sampled_from(sorted(OPERATORS)).flatmap(operator_cases))
def test_a_case_round_trips_drops_any_feature_in_one_step_and_shrinks_to_the_plainest(case):
    assert Case.from_json(case.to_json()) == case
    for feature in case.features():
        assert any(feature not in simpler.features() for simpler in case.simpler()), feature
    least = shrink(case, lambda _: True, 1000)
    assert (least.features(), len(least.requests), least.requests[0].tokens) == (frozenset(), 1, 1)


def test_check_has_every_switch_of_every_operator_and_can_be_kept_to_one():
    for name, spec in OPERATORS.items():
        suite = KernelsSuite(SuiteOptions(kernel=name), run=None)
        cases = suite.check_cases()
        assert {case.kernel for case in (*cases, *suite.fuzz_cases(1, 0))} == {name}
        assert {*spec.switches, *spec.sizes} <= {feature for case in cases for feature in case.features()}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"kernel": "lora_expnd"}, "did you mean 'lora_expand'"),
        ({"kernel": "fused_moe", "sizes": {"topk": 2}}, "did you mean 'top_k'"),
        ({"kernel": "fused_moe", "sizes": {"top_k": 5}}, "at least top_k"),
        ({"kernel": "fused_moe", "switches": ["padding"]}, "does not take 'padding'"),
        ({"kernel": "lora_shrink", "sizes": {"rank": 0}}, "rank is 0"),
        ({"kernel": "mamba_update", "requests": [{"tokens": 2}]}, r"cannot take \(tokens=2\)"),
        ({"kernel": "conv_prefill", "requests": []}, "needs a request"),
    ],
)
def test_a_bad_case_is_refused_with_its_cause(fields, words):
    with pytest.raises(DataError, match=words):
        Case.from_json({"type": "operator", **fields})
