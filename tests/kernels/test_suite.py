"""The suite on real vLLM, and its oracles on planted faults."""

import dataclasses
from pathlib import Path

import pytest

from vllm_harness.errors import HarnessError
from vllm_harness.records.report import Report
from vllm_harness.runner.gaps import Gaps
from vllm_harness.runner.search import Search
from vllm_harness.runner.session import Session
from vllm_harness.strategies.kernel.case import KernelCase, Request
from vllm_harness.strategies.kernel.specs import KERNELS
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.suites.kernels.plan import KernelsSuite
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.resolve import resolve_target
from vllm_harness.targets.target import Target

FAULTY = Path(__file__).with_name("faulty_kernels.py")
ON_CPU = [name for name, spec in KERNELS.items() if not spec.gpu_only]
LONG = (Request(3, 60),)


def simplest(kernel, **fields):
    return KernelCase(kernel, **KERNELS[kernel].simplest_fields() | fields)


def findings_of(session, cases):
    report = Report("check", session.target.to_json())
    search = Search(session, "kernels", report)
    search.triage.process(search.run(cases))
    return report.findings


@pytest.mark.parametrize("kernel", ON_CPU)
def test_each_adapter_runs_its_kernel_and_the_oracles_stay_quiet(pinned, kernel):
    trial, violations = pinned.examine(
        "kernels", simplest(kernel, requests=(Request(),) * 2, dtype="bfloat16")
    )
    assert (trial.outcome.verdict, violations) == ("accepted", [])
    assert trial.outcome.facts["error"] <= trial.outcome.facts["allowance"] < 0.2


@pytest.mark.parametrize(
    ("name", "fields", "kind", "words"),
    [
        ("ignores_sinks_in_groups", {"sinks": True, "group": 2}, "mismatch", "the output is"),
        ("wrong_lse", {}, "mismatch", "the log-sum-exp is"),
        (
            "reads_past_the_table",
            {},
            "out-of-bounds",
            "load outside `block_table`, at element 1 of 1, at paged_",
        ),
        ("scales_the_query_in_place", {}, "out-of-bounds", "wrote to query"),
        ("writes_between_rows", {"strides": "token"}, "out-of-bounds", "wrote to the gaps in output"),
        ("wavers", {"relation": "repeat"}, "inconsistent", "a repeat gives"),
        ("depends_on_pages", {"relation": "page_order"}, "inconsistent", "another order of pages gives"),
        ("raises", {}, "crash", "KeyError: 'tile'"),
    ],
)
def test_each_oracle_fires_on_its_fault_alone(pinned, name, fields, kind, words):
    (violation,) = pinned.judge("kernels", KernelCase(f"{FAULTY}:{name}", LONG, **fields))
    assert violation.kind == kind
    assert words in violation.message
    assert pinned.judge("kernels", KernelCase(f"{FAULTY}:sound", LONG, **fields)) == []


def test_the_non_causal_window_is_found_once_and_in_three_tokens(pinned):
    cases = [
        KernelCase(kernel, (Request(6, 9),), group=2, causal=False, window=3)
        for kernel in ("TRITON_ATTN", "unified")
    ]
    (finding,) = findings_of(pinned, cases)
    assert finding.case == KernelCase("unified", (Request(3),), causal=False, window=2)


def test_a_users_kernel_is_searched_within_what_it_declares(pinned):
    def search(name):
        suite = KernelsSuite(SuiteOptions(kernel=f"{FAULTY}:{name}"), pinned.run)
        richest_first = sorted(suite.fuzz_cases(0, 0), key=lambda case: (not case.sinks, -case.group))
        return findings_of(pinned, richest_first[:10])

    (finding,) = search("ignores_sinks_in_groups")
    assert (finding.where, finding.case.features()) == (
        f"{FAULTY.name}:ignores_sinks_in_groups",
        {"sinks", "grouped"},
    )
    assert search("particular") == []


def test_a_users_kernel_gets_fixed_cases_too(pinned):
    cases = KernelsSuite(SuiteOptions(kernel=f"{FAULTY}:particular"), pinned.run).check_cases()
    verdicts = {(case.kv_heads > 1, pinned.run(case).verdict) for case in cases}
    assert verdicts == {(True, "accepted"), (False, "unsupported")}


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (f"{FAULTY}:undeclared", "without @attention_kernel"),
        (f"{FAULTY}:absent", "has no absent"),
        ("no_such_module:kernel", "cannot load no_such_module"),
        ("decod", "did you mean 'decode'"),
    ],
)
def test_a_bad_kernel_option_is_an_error(pinned, kernel, words):
    with pytest.raises(HarnessError, match=words):
        KernelsSuite(SuiteOptions(kernel=kernel), pinned.run).fuzz_cases(0, 0)


def test_faults_planted_in_vllm_are_laid_at_the_right_door(pinned_target):
    edits = {
        "vllm/v1/attention/backends/triton_attn.py": ("softcap=self.logits_soft_cap", "softcap=0"),
        "vllm/v1/attention/ops/triton_attention_helpers.py": (
            "-tl.sqrt((-relative_pos)",
            "tl.sqrt((-relative_pos)",
        ),
        "vllm/v1/attention/ops/triton_reshape_and_cache_flash.py": ("if slot_idx < 0:", "if slot_idx < -1:"),
    }
    texts = {
        file: (pinned_target.package.parent / file).read_text().replace(*edit) for file, edit in edits.items()
    }
    with Session(edited_target(pinned_target, texts), jobs=1) as session:
        for fields, kernel, where in (
            ({"softcap": 2.0}, "TRITON_ATTN", "TritonAttentionImpl.forward"),
            ({"alibi": "sqrt"}, "TRITON_ATTN", "unified_attention"),
            ({"padding": 1}, "cache_write", "reshape_and_cache_kernel_flash"),
        ):
            (violation,) = session.judge("kernels", simplest(kernel, requests=LONG, **fields))
            assert violation.where.endswith(f":{where}")


@pytest.mark.vllm
def test_on_triton_3_6_what_a_release_lacks_is_unsupported_and_the_rest_runs():
    with Session(resolve_target("0.26.0"), jobs=1) as session:
        fp8 = simplest("unified", requests=LONG, dtype="bfloat16", cache="fp8_e4m3", splits=2)
        trial, violations = session.examine("kernels", fp8)
        assert (trial.outcome.verdict, violations) == ("accepted", [])
        outcome = session.run(simplest("decode", window=4))
        assert (outcome.verdict, outcome.message) == (
            "unsupported",
            "the target's decode_attention_fwd takes no sliding_window",
        )
        assert Gaps(session, "kernels").objection(simplest("decode", window=4), outcome.message) is None


def test_a_kernel_that_never_ran_is_a_problem():
    target = Target("0.35.0", Path(), Path(), "0.35.0")
    gaps = Gaps(Session(target, jobs=1), "kernels")
    gaps.note(simplest("merge"), "the target has no such thing")
    (problem,) = gaps.problems()
    assert problem.startswith("1 kernels case could not be tested, and nothing expects that")


def test_a_gpu_adds_production_sizes_and_the_compiled_libraries():
    on_cpu, on_gpu = (KernelsSuite(SuiteOptions(device=device), run=None) for device in ("cpu", "cuda"))
    added = set(on_gpu.check_cases()) - set(on_cpu.check_cases())
    assert {case.kernel for case in added} == KERNELS.keys()
    assert max(request.length for case in added for request in case.requests) > 8000
    assert on_gpu.worker(simplest("unified")).real_gpu


def test_without_a_gpu_the_device_is_an_error(pinned):
    suite = KernelsSuite(SuiteOptions(device="cuda"), run=None)
    hidden = dataclasses.replace(suite.worker(simplest("unified")), real_gpu=False)
    with pytest.raises(HarnessError, match="needs a GPU"):
        pinned._pool.run(hidden, simplest("unified"), timeout=60)
