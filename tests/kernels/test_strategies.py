"""Kernel cases: every edge is reachable, and shrinking ends where it should."""

import functools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_harness.kernels.adapters.registry import ADAPTERS
from vllm_harness.kernels.paging import make_block_table, token_slots
from vllm_harness.runner.shrinking import shrink
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.kernel.builder import build_case
from vllm_harness.strategies.kernel.case import KernelCase, Request
from vllm_harness.strategies.kernel.corpus import edge_cases, read_corpus
from vllm_harness.strategies.kernel.fields import FEATURES
from vllm_harness.strategies.kernel.specs import KERNELS
from vllm_harness.strategies.kernel.strategies import kernel_cases
from vllm_harness.strategies.plain import DataError

ANY_CASE = st.one_of([kernel_cases(name) for name in KERNELS])


@functools.cache
def drawn(kernel):
    choose = random.Random(0).choice
    return [build_case(KERNELS[kernel], choose) for _ in range(300)]


def test_every_kernel_has_an_adapter_and_every_feature_a_kernel():
    assert ADAPTERS.keys() == KERNELS.keys()
    assert {
        feature for case in read_corpus(production=False) for feature in case.own_features
    } == FEATURES.keys() - {"compiled"}


@pytest.mark.parametrize("spec", KERNELS.values(), ids=KERNELS)
def test_the_corpus_has_every_feature_that_a_kernel_declares(spec):
    cases = [case for case in read_corpus(production=spec.gpu_only) if case.kernel == spec.name]
    unreachable = (
        {"unit_window"}
        if spec.where.endswith(("encoder_attention", "attention.py:context_attention_fwd"))
        else set()
    )
    missing = spec.supports - {feature for case in cases for feature in case.own_features}
    assert missing <= ({"large_group", "unit_window"} if spec.gpu_only else unreachable)
    assert all(map(spec.is_reachable, cases))


EDGES = {
    "a window inside a block": lambda case: 1 < case.window < case.block_size < case.requests[0].length,
    "a length just over a block": lambda case: any(r.length == case.block_size + 1 for r in case.requests),
    "prefill, decode and verify": lambda case: (
        {0, 1, 2} <= {(r.query > 1) + (r.query > 8) for r in case.requests}
    ),
    "an empty request before others": lambda case: case.requests[0].query == 0,
    "a query longer than 128": lambda case: any(request.query > 128 for request in case.requests),
    "a page in two rows": lambda case: (
        len(make_block_table(case)) > 1 and make_block_table(case)[0][0] == make_block_table(case)[1][0] != 0
    ),
    "a freed page": lambda case: any(-1 in slots for slots in token_slots(case)),
    "three score options at once": lambda case: {"softcap", "sinks", "window"} <= case.features(),
}


@pytest.mark.parametrize("edge", EDGES)
def test_edges_are_reached(edge):
    assert any(map(EDGES[edge], drawn("unified") + drawn("TRITON_ATTN") + drawn("prefill")))


@settings(max_examples=150)
@given(ANY_CASE)
def test_a_case_round_trips_and_can_drop_any_feature_in_one_step(case):
    assert Case.from_json(case.to_json()) == case
    candidates = list(case.simpler())
    for feature in case.features() - {case.kernel}:
        assert any(feature not in candidate.features() for candidate in candidates), feature


@settings(max_examples=25)
@given(ANY_CASE, st.randoms(use_true_random=False))
def test_any_path_through_simpler_cases_ends_with_no_feature(case, choose):
    seen = set()
    while candidates := list(case.simpler()):
        assert case.key() not in seen
        seen.add(case.key())
        case = choose.choice(candidates)
    assert not case.features()


def test_cases_with_one_planted_cause_shrink_to_one_case():
    def fails(case):
        return case.softcap and any(request.length > 33 for request in case.requests)

    shrunk = {shrink(case, fails, 400) for case in list(filter(fails, drawn("unified")))[:8]}
    assert {(case.features(), case.requests) for case in shrunk} == {
        (frozenset({"softcap"}), (Request(1, 33),))
    }


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"kernel": "unifed"}, "did you mean 'unified'"),
        ({"kernel": "decode", "sinks": True}, "decode does not take sinks"),
        ({"kernel": "prefill", "requests": [{"context": 3}]}, "prefill needs requests with no context"),
        ({"kernel": "unified", "freed_pages": True}, "freed_pages needs window"),
        ({"kernel": "unified", "causal": False, "alibi": "linear"}, "no meaning together"),
        ({"kernel": "unified", "group": 0}, "group must be at least 1"),
        ({"kernel": "unified", "requests": [{"query": 2, "spans": [[0, 2]]}]}, "inside the request"),
        ({"kernel": "unified", "requests": []}, "at least one request"),
    ],
)
def test_a_case_that_breaks_a_precondition_is_refused(fields, words):
    with pytest.raises(DataError, match=words):
        Case.from_json({"type": "kernel", **fields})


def test_only_a_users_kernel_loads_code():
    assert KernelCase("unified").loads_code() == ()
    assert KernelCase("mine.py:kernel").loads_code() == ("mine.py:kernel",)


def test_the_edge_cases_put_a_window_just_after_a_freed_page():
    freed = [case for case in edge_cases(KERNELS["unified"]) if case.freed_pages]
    assert {case.requests[0].causal for case in freed} == {None, True, False}
    assert all(case.requests[0].context - case.window + 1 == case.block_size for case in freed)
