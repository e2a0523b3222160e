"""Spreading jobs over threads, and shrinking."""

import itertools
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_harness.runner.scheduling import map_by_group
from vllm_harness.runner.shrinking import shrink

from .toy.suite import case


def never():
    return False


@settings(max_examples=40)
@given(groups=st.lists(st.integers(0, 4), max_size=40), threads=st.integers(1, 6))
def test_each_job_runs_once_and_results_keep_their_order(groups, threads):
    ran = []
    results = map_by_group(lambda index: ran.append(index) or -index, groups, threads, never)
    assert list(results.items()) == [(index, -index) for index in sorted(ran)]
    assert len(ran) == len(groups)


def test_a_thread_finishes_one_group_before_it_takes_another():
    groups, ran = "abcabcab", []
    map_by_group(lambda index: ran.append(groups[index]), groups, 1, never)
    assert len(list(itertools.groupby(ran))) == 3


def test_threads_share_a_single_group():
    meeting = threading.Barrier(2, timeout=60)
    assert sorted(map_by_group(lambda _: meeting.wait(), "aa", 2, never).values()) == [0, 1]


def test_no_job_starts_after_a_stop_or_an_error():
    ran = []
    assert list(map_by_group(ran.append, "aaaaa", 1, lambda: len(ran) == 2)) == [0, 1]
    with pytest.raises(ZeroDivisionError):
        map_by_group(lambda index: ran.append(1 / (1 - index)), "aaaaa", 1, never)
    assert len(ran) == 3


@settings(max_examples=30)
@given(options=st.dictionaries(st.sampled_from("abcdefgh"), st.integers(1, 99), min_size=1), data=st.data())
def test_a_case_shrinks_to_the_options_that_it_needs(options, data):
    needed = data.draw(st.sets(st.sampled_from(sorted(options))))
    shrunk = shrink(case(**options), lambda candidate: needed <= set(candidate.options), steps=500)
    assert shrunk.options == dict.fromkeys(needed, 1)


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_shrinking_keeps_to_its_steps_and_tries_nothing_twice(steps):
    start, tried = case(**dict.fromkeys("abcdefgh", 50)), []
    assert shrink(start, lambda candidate: tried.append(candidate.key()), steps) == start
    assert len(tried) == len(set(tried)) == steps
