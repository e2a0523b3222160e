import itertools
import json
import random

import pytest
from hypothesis import find, given, settings

from vllm_harness.runner.shrinking import shrink
from vllm_harness.strategies import EngineCase, engine_cases
from vllm_harness.strategies.engine import corpus as engine_corpus
from vllm_harness.strategies.engine.corpus import target_levels
from vllm_harness.strategies.engine.factors import CACHE_DTYPE, DCP, FACTORS, METHOD, TP
from vllm_harness.strategies.engine.odd_configs import marked_if_odd
from vllm_harness.strategies.engine.option_space import GuardSite, Option, OptionSpace
from vllm_harness.strategies.engine.steering import Steering

SPACE = OptionSpace(
    options=(Option("depth", values=(2, 4), edges=(0,), default=1), Option("wide", values=(True,)))
)


def test_the_committed_array_covers_every_pair_of_levels():
    met = {pair for row in engine_corpus.covering_rows() for pair in itertools.combinations(row.items(), 2)}
    levels = [[(factor, level) for level in names] for factor, names in FACTORS.items()]
    wanted = {pair for two in itertools.combinations(levels, 2) for pair in itertools.product(*two)}
    assert wanted == met, "run scripts/make_covering_array.py"


def test_a_new_option_adds_cases_and_changes_none():
    larger = OptionSpace(options=(Option("added", values=(1,)), *SPACE.options))
    before, after = (
        {case.key() for case in engine_corpus.option_cases(EngineCase(), space)} for space in (SPACE, larger)
    )
    assert before < after
    assert all("added" in key for key in after - before)


@given(engine_cases(space=SPACE))
def test_cases_round_trip_through_json(case):
    assert EngineCase.from_json(json.loads(json.dumps(case.to_json()))) == case


@given(engine_cases(space=SPACE))
def test_every_case_shrinks_to_the_plainest(case):
    assert shrink(case, lambda _: True, steps=200) == EngineCase(upto="config")


@pytest.mark.parametrize(
    "wanted",
    [
        lambda case: case.gpu == "T4" and case.model == "mla",
        lambda case: METHOD in case.options and CACHE_DTYPE in case.options,
        lambda case: "nnodes" in case.options,
        lambda case: case.options.get("depth") == 0,
        lambda case: "head_dim" in case.model_config,
    ],
)
def test_edges_are_reachable(wanted):
    assert wanted(
        find(engine_cases(space=SPACE), wanted, settings=settings(max_examples=5000, phases=["generate"]))
    )


def test_a_planted_bug_shrinks_to_what_it_needs():
    case = EngineCase(model="moe", gpu="B200", options={TP: 8, DCP: 4, "seed": 3, CACHE_DTYPE: "fp8"})
    shrunk = shrink(case, lambda other: other.options.get(DCP, 1) > 1 and other.gpu == "B200", steps=60)
    assert shrunk == EngineCase(gpu="B200", options={DCP: 2}, upto="config")


@pytest.mark.parametrize(
    "bounds", [{"gpus": []}, {"models": ["dence"]}, {"max_factors": -1}, {"gpus": ["V0"]}]
)
def test_impossible_bounds_raise_at_once(bounds):
    with pytest.raises(ValueError):
        engine_cases(**bounds)


def test_a_value_that_steering_makes_up_for_a_usual_key_is_not_taken_for_a_real_model():
    guard = GuardSite("vllm/config/model.py", 1, "f", "bad head_dim", ("hf_config",), constants=("head_dim",))
    aimed = Steering(OptionSpace(guards=(guard,)), {}).cases(EngineCase(), random.Random(0), 40)
    bent = [case for case in aimed if "head_dim" in case.model_config]
    assert bent
    assert all(marked_if_odd(case).odd_config for case in bent)
    assert not marked_if_odd(EngineCase(model_config={"head_dim": 48})).odd_config


def test_steering_learns_which_case_moves_a_setting():
    guard = GuardSite("vllm/config/x.py", 1, "check", "", near=("is_moe", "depth"), constants=(4,))
    steering = Steering(OptionSpace(options=SPACE.options, guards=(guard,)), {"model_config.is_moe": False})
    steering.learn(EngineCase(model="moe"), {"model_config.is_moe": True})
    aimed = steering.cases(EngineCase(), random.Random(0), 40)
    assert any(case.model == "moe" and case.options == {"depth": 4} for case in aimed)

    steering.note_refusal(aimed[0], [("vllm/engine/arg_utils.py", 0), (guard.file, guard.line)])
    assert steering.cases(EngineCase(), random.Random(0), 40) == []


def test_a_backend_that_only_the_target_has_is_served_on_both_kinds_of_model():
    space = OptionSpace(options=(Option("attention-backend", ("TRITON_ATTN", "TOMORROW")),))
    built = [(case.model, case.options, case.upto) for case in target_levels(EngineCase(), space)]
    assert built == [(model, {"attention-backend": "TOMORROW"}, "serve") for model in ("dense", "mla")]
