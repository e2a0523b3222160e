"""A speculative method that the harness has never seen gets its set-up from what its source reads."""

import dataclasses

import pytest

from vllm_harness.errors import HarnessError
from vllm_harness.records.outcome import Outcome
from vllm_harness.suites.speculative.methods import subject_of, take_survey


@pytest.fixture(scope="module")
def survey(pinned):
    return take_survey(pinned.run, ())


def named(survey, name, /, **changes):
    return dataclasses.replace(next(method for method in survey.methods if method.name == name), **changes)


@pytest.mark.parametrize("name", ["single_forward", "double_forward"])
def test_the_host_and_the_keys_are_read_from_the_source(survey, name):
    method = named(survey, name)
    assert (method.host, "single_forward.block_size" in method.target_keys) == ("ZayaForCausalLM", True)


def test_what_an_author_supplies_is_what_is_tried(survey):
    supplied = {"target": {"own": {"width": 3}}, "options": {"block-size": 32}, "gpu": "RTX 4090"}
    method, tried = named(survey, "ngram", name="new", supplied=supplied), []
    subject = subject_of(method, survey, lambda case: tried.append(case) or Outcome("accepted", "run"), ())
    engine = tried[0].engine_case()
    assert (engine.target_json["own"], engine.options["block-size"], engine.gpu) == (
        {"width": 3},
        32,
        "RTX4090",
    )
    assert not subject.obstacle


def test_a_method_that_does_not_start_is_told_what_to_supply(survey):
    subject = subject_of(
        named(survey, "eagle", name="new"), survey, lambda _: Outcome("refused", "config", "no"), ()
    )
    assert 'fuzz_setup = {"target":' in subject.obstacle


def test_a_mistake_in_what_is_supplied_is_named(survey):
    with pytest.raises(HarnessError, match=r"has a bad fuzz_setup.*targte"):
        subject_of(named(survey, "ngram", name="new", supplied={"targte": {}}), survey, None, ())
