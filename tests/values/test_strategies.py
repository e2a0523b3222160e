"""The `run` stage's cases reach their edges, and its measure of distance is sound."""

import pytest
from hypothesis import Phase, find, settings

from vllm_harness.records.facts.values import NOT_FINITE, distance, distances
from vllm_harness.strategies import EngineCase
from vllm_harness.strategies.engine import runs
from vllm_harness.strategies.engine.odd_configs import marked_if_odd
from vllm_harness.strategies.engine.requests import Request
from vllm_harness.strategies.engine.run_strategies import request_lists, run_cases


@pytest.mark.parametrize(
    "edge",
    [
        lambda batch: any(item.prompt < runs.WINDOW < item.prompt + item.new for item in batch),
        lambda batch: any(item.prompt == runs.BLOCK for item in batch),
        lambda batch: sum(min(item.prompt, item.shared) > runs.BLOCK for item in batch) > 1,
        lambda batch: len(batch) > 1 and any(item.prompt == 1 and item.arrives for item in batch),
        lambda batch: any(0 < item.aborted < item.new for item in batch),
    ],
    ids=["decodes across the window", "fills a block", "shares a block", "one late token", "aborts"],
)
def test_traffic_reaches(edge):
    assert edge(find(request_lists(), edge, settings=settings(max_examples=2000, phases=[Phase.generate])))


def test_the_simplest_case_is_one_short_request():
    case = find(run_cases(), lambda _case: True)
    assert (case.model, case.options, case.requests) == (
        "dense",
        runs.FEW_SEQUENCES.options,
        (Request(new=2),),
    )


def test_every_fixed_case_is_judged():
    base = EngineCase()
    assert not any(marked_if_odd(case).odd_config for case in (*runs.run_corpus(base), *runs.run_grid(base)))


def test_the_plain_twin_keeps_what_changes_the_answer():
    case = runs.run_case(EngineCase(), "dense", runs.FP8_CACHE, runs.CHUNKED, runs.SECOND_RUNNER)
    twin = runs.without_speed_options(case)
    assert (set(twin.options), twin.env) == ({"max-num-seqs", "kv-cache-dtype", "enforce-eager"}, {})


def test_a_token_that_one_row_leaves_out_counts_from_the_last_that_it_lists():
    assert distance({"1": -1.0, "2": -2.0}, {"1": -1.0, "3": -2.0}) == 0
    assert distance({"1": -1.0, "2": -4.0}, {"3": -1.0, "2": -4.0}) == 3
    assert distance({"1": None}, {"1": -1.0}) == NOT_FINITE


def test_rows_are_compared_only_while_the_texts_agree():
    rows = {str(at): {"1": -1.0} for at in range(3)}
    first, second = ({"text": text, "rows": rows} for text in ([5, 6, 7], [5, 6, 8]))
    assert distances(first, second, tied=[0]) == {1: 0}
