"""Traces as data, and the strategies that make them."""

import json

import pytest
from hypothesis import find, given, settings
from hypothesis.stateful import run_state_machine_as_test

from vllm_harness.runner.shrinking import shrink
from vllm_harness.strategies import SchedulerMachine, Trace, traces
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.plain import DataError
from vllm_harness.strategies.scheduler.actions import Abort, Add, Run, Step
from vllm_harness.strategies.scheduler.case import Layer
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.suites.scheduler.plan import SchedulerSuite


@pytest.fixture(scope="module")
def corpus():
    return SchedulerSuite(SuiteOptions(), run=None).check_cases()


@settings(max_examples=25)
@given(traces(max_steps=8))
def test_a_trace_survives_json_and_shrinks_to_nothing_special(trace):
    assert Case.from_json(json.loads(trace.key())) == trace
    least = shrink(trace, lambda candidate: True, 1000)
    assert (least.features(), len(least.steps)) == (frozenset(), 1)


def test_each_feature_can_be_taken_away_in_a_few_moves(corpus):
    """The known list tells defects apart by doing so."""
    for trace in corpus[1::160]:
        for feature in trace.features():
            lacking = shrink(trace, lambda item, feature=feature: feature not in item.features(), 1000)
            assert feature not in lacking.features() or feature in ("sliding", "mamba"), trace.describe()


def test_check_has_every_rule_and_layout(corpus):
    features = set().union(*(trace.features() for trace in corpus))
    wanted = (
        "sliding chunked mamba checkpoints async_scheduling drafter context_ranks pipeline-parallel-size "
        "priority salt adapter image stop_after abort mid_step reset preempt transfer remote fails_at "
        "sends turns"
    )
    assert {*wanted.split(), "unequal blocks", "no prefix caching"} <= features
    assert corpus == SchedulerSuite(SuiteOptions(), run=None).check_cases()


def test_a_trace_reads_as_a_few_steps():
    steps = (Add(0, (Run(5), Run(4, image=2)), max_tokens=3), Step(2), Abort(0, mid_step=True))
    assert Trace(steps, layers=(Layer(), Layer("sliding", 6)), images=True).describe() == (
        "full + sliding 6 layers, images=True: add(0: 100..104 + image 2 of 4 tokens, max_tokens=3); "
        "step(times=2); abort(0, mid_step); run until idle"
    )


def add(**fields):
    return {"type": "add", "request": 0, "prompt": [{"length": 2}]} | fields


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"steps": [{"type": "stpe"}]}, "did you mean 'step'"),
        ({"steps": [add(prompt=[{"length": 32}])]}, "fills max_len"),
        ({"steps": [add(prompt=[])]}, "needs a prompt"),
        ({"steps": [add(adapter=1)]}, "needs adapters, images or a connector"),
        ({"steps": [add(), add()]}, "the same number"),
        ({"steps": [{"type": "step", "times": -1}]}, "cannot be negative"),
        ({"layers": [{"kind": "sliding"}]}, "a sliding layer cannot have span 0"),
        ({"layers": []}, "needs a layer"),
        ({"block_size": 0}, "block_size is 0"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(fields, words):
    with pytest.raises(DataError, match=words):
        Case.from_json({"type": "trace"} | fields)


def test_only_a_trace_that_names_code_needs_trust():
    assert Trace(connector="both", drafter="eagle").loads_code() == ()
    assert Trace(options={"scheduler-cls": "theirs.Scheduler"}).loads_code()


def test_an_impossible_bound_raises_at_once():
    with pytest.raises(ValueError, match="did you mean 'sliding'"):
        traces(layouts=[("slidng",)])
    with pytest.raises(ValueError, match="max_steps"):
        traces(max_steps=0)


def test_the_strategy_keeps_to_its_layouts_and_reaches_a_window_smaller_than_a_block():
    found = find(
        traces(layouts=[("sliding",)], max_steps=1), lambda item: item.layers[0].span < item.block_size
    )
    assert found.layers == (Layer("sliding", 3),)


def test_the_machine_shrinks_a_failure_to_its_steps():
    seen = []

    class Machine(SchedulerMachine):
        LAYOUTS = (("full",),)

        def check(self, trace):
            seen.append(trace)
            assert "abort" not in trace.features()

    with pytest.raises(AssertionError):
        run_state_machine_as_test(Machine, settings=settings(stateful_step_count=6))
    assert [type(step) for step in seen[-1].steps] == [Add, Abort]
