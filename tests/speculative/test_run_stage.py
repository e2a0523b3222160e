"""Real engines: sound methods give no finding, and each planted fault gives its own."""

import dataclasses
import json
from pathlib import Path

import pytest

from vllm_harness.errors import HarnessError
from vllm_harness.records.trial import Trial
from vllm_harness.strategies import Request as SharedRequest
from vllm_harness.strategies import Sampling
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.strategies.speculative.case import DRAFT_LENGTH, DRAFT_SAMPLING, Request, RunCase
from vllm_harness.strategies.speculative.corpus import CACHED, CRAMPED, CROWD, SERVED, WITH_FEATURES
from vllm_harness.strategies.speculative.method_setups import MethodSetup
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.suites.speculative.oracles.drafter_health import logits_equal_a_fresh_prefill
from vllm_harness.suites.speculative.plan import SpeculativeSuite

ROOT = Path(__file__).parents[2]
PLUGINS = tuple(
    str(ROOT / path)
    for path in (
        "examples/echo_method.py",
        "benchmarks/rediscover/planted_methods.py",
        "tests/speculative/faulty_methods.py",
    )
)
SHORT = RunCase((Request(prompt=3, max_tokens=5, script=(0, 2), stop_at=3),))
HOT_CROWD = dataclasses.replace(CROWD, requests=(Request(prompt=2, temperature=2.0, copies=64),))
SAMPLED = RunCase((Request(max_tokens=6, temperature=0.5, copies=4),), {DRAFT_LENGTH: 1})
STOPPING = RunCase(sampled=(SharedRequest(5, 6, sampling=Sampling(stop_token=2)),))


def echo(name, scenario):
    return MethodSetup(name, "eagle", plugins=PLUGINS).run_case(scenario)


def suite_for(session, **options):
    return SpeculativeSuite(SuiteOptions(plugins=PLUGINS, **options), session.run)


def test_requests_with_features_get_an_engine_with_their_tokenizer():
    assert RunCase(sampled=(SharedRequest(),)).engine_key() != STOPPING.engine_key()


@pytest.mark.parametrize("method", ["ngram", "eagle3", "dflash"])
def test_a_built_in_method_is_sound(pinned, method):
    trial, violations = pinned.examine("speculative", MethodSetup(method, method).run_case(SERVED))
    facts = trial.outcome.facts
    assert violations == []
    assert (trial.outcome.chosen["backend"], trial.outcome.chosen["graph_mode"][:4]) == ("FLASH_ATTN", "FULL")
    assert facts["seen"]["drafts accepted"] > 0
    assert facts["seen"]["prefix-cache hits"] > 0
    assert bool(facts["logit_gaps"]) == (method != "ngram")


def test_a_method_that_needs_a_target_of_one_family_is_sound_on_it(pinned):
    setup = MethodSetup("dfly", "dfly")
    trial, violations = pinned.examine("speculative", setup.run_case(SERVED))
    assert (violations, pinned.judge("speculative", setup.engine_case())) == ([], [])
    assert trial.outcome.facts["seen"]["drafts accepted"] > 0
    assert trial.outcome.facts["logit_gaps"]


@pytest.mark.parametrize(
    "method", ["eagle3", "dfly"], ids=["a draft of its own", "a draft inside the target"]
)
def test_a_method_meets_the_features_of_sampling(pinned, method):
    trial, violations = pinned.examine("speculative", MethodSetup(method, method).run_case(WITH_FEATURES))
    assert (violations, trial.outcome.facts["with_features"]) == ([], len(WITH_FEATURES.sampled))


def test_a_crash_on_a_forked_copy_alone_is_no_finding(pinned):
    assert pinned.verdict_on(echo("NeedsItsProcess", SHORT)).verdict == "accepted"


def test_the_example_is_sound_under_preemption_and_at_the_limit(pinned):
    case = dataclasses.replace(echo("echo", CRAMPED), against_plain=True)
    trial, violations = pinned.examine("speculative", case)
    facts = trial.outcome.facts
    assert violations == []
    assert facts["seen"]["preemptions"] > 0
    assert facts["seen"]["prefill chunks"] > 0
    assert facts["logit_gaps"], "the logits of greedy drafts are seen too"
    assert len(facts["requests"][2]["tokens"]) == 33 - 28


def test_the_example_draws_its_drafts_rightly(pinned):
    trial, violations = pinned.examine("speculative", echo("echo", CROWD))
    assert violations == []
    assert trial.outcome.facts["draft_likelihoods"]["draws"] == 16 * 4


def test_a_case_does_not_depend_on_those_before_it(pinned):
    case = echo("echo", SHORT)
    first = pinned.run(case, fresh=True)
    pinned.run(dataclasses.replace(case, seed=1))
    assert pinned.run(case) == first


@pytest.mark.parametrize(
    ("method", "scenario", "kind", "words"),
    [
        ("no_lookahead", RunCase((Request(prompt=16),)), "out-of-bounds", "outside the blocks"),
        ("shared_draft_kv", CACHED, "mismatch", "fresh prefill"),
        ("shared_draft_kv", SERVED, "mismatch", "fresh prefill"),
        ("positions_off_by_one", SHORT, "mismatch", "takes the values [-1, 0]"),
        ("keeps_rejected_drafts", SHORT, "mismatch", "fresh prefill"),
        ("wrong_temperature", HOT_CROWD, "mismatch", "temperature x0.7"),
        ("shares_noise", CROWD, "mismatch", "noise that verification uses"),
        ("outside_the_vocabulary", CROWD, "out-of-bounds", "no row 61"),
        ("StaysOnAnIndex", SHORT, "mismatch", "a draft sits -1"),
        ("ShiftsTheTarget", SHORT, "mismatch", "greedy output differs from transformers'"),
        ("ShiftsTheTarget", SAMPLED, "mismatch", "sampled output does not follow"),
        ("RefusesEverything", SHORT, "mismatch", "2 were right, and 0 were accepted"),
        ("RunsPastStops", SHORT, "mismatch", "ends in the wrong place"),
        ("RunsPastStops", STOPPING, "mismatch", "stop_token_ids is not honoured"),
        ("GivesUpLate", SHORT, "fail-open", "not supported"),
        ("OverrunsABuffer", SHORT, "out-of-bounds", "store outside `flags`"),
        ("Segfaults", SHORT, "crash", "SIGSEGV"),
    ],
)
def test_a_planted_fault_is_named(pinned, method, scenario, kind, words):
    [violation] = pinned.judge("speculative", echo(method, scenario))
    assert violation.kind == kind
    assert words in violation.message


def test_a_crash_is_placed_in_the_plugin(pinned):
    [violation] = pinned.judge("speculative", echo("Raises", SHORT))
    assert (violation.kind, violation.where) == ("crash", "faulty_methods.py:Raises.remember")


def test_output_is_compared_with_a_plain_engine(pinned):
    case = dataclasses.replace(echo("echo", SHORT), against_plain=True)
    other_prompt = pinned.run(dataclasses.replace(case, seed=1))
    [oracle] = pinned.suite("speculative").oracles(case)
    [violation] = oracle(Trial(case, pinned.run(case), lambda _plain: other_prompt))
    assert "speculation changes greedy output" in violation.message


@pytest.mark.parametrize(
    ("near_ties", "elsewhere", "is_found"), [(2, 0, False), (2, 2, True), (4, 0, True), (0.9, 2, False)]
)
def test_a_narrow_miss_in_16_bits_must_come_back_with_other_prompts(pinned, near_ties, elsewhere, is_found):
    case = echo("echo", SERVED)
    sound = pinned.run(case)

    def with_gap(size):
        gaps = [{"prefix": 3, "draft": 0, "gap": size * sound.facts["near_tie"]}]
        return dataclasses.replace(sound, facts=sound.facts | {"logit_gaps": gaps})

    trial = Trial(case, with_gap(near_ties), lambda _other: with_gap(elsewhere))
    assert bool(list(logits_equal_a_fresh_prefill(trial))) == is_found


def test_a_method_that_cannot_start_is_a_problem_until_it_has_its_draft(pinned, tmp_path):
    [problem] = suite_for(pinned, method="NeedsARank").problems()
    assert all(words in problem for words in ("NeedsARank was not exercised", "no echo_rank", "--model"))

    full_size = PROFILES["dense"] | {"hidden_size": 4096, "vocab_size": 128256, "echo_rank": 4}
    (tmp_path / "config.json").write_text(json.dumps(full_size))
    suite = suite_for(pinned, method="NeedsARank", models=(str(tmp_path),))
    case = next(case for case in suite.check_cases() if isinstance(case, RunCase))
    suite.observe(pinned.examine("speculative", dataclasses.replace(case, requests=SHORT.requests))[0])
    assert suite.problems() == []


def test_a_method_with_no_logits_is_reported_as_not_checked(pinned):
    suite = suite_for(pinned, method="suffix")
    case = MethodSetup("suffix", "suffix").run_case(
        dataclasses.replace(SHORT, options={DRAFT_SAMPLING: "greedy"})
    )
    suite.observe(pinned.examine("speculative", case)[0])
    assert "draft logits NOT CHECKED" in suite.notes()["lines"][1]


@pytest.mark.parametrize(
    ("options", "words"),
    [({"method": "ecko"}, "did you mean 'echo'"), ({"models": ("small",)}, "needs --method")],
)
def test_bad_options_are_named(pinned, options, words):
    with pytest.raises(HarnessError, match=words):
        suite_for(pinned, **options).check_cases()


def test_a_case_names_the_code_that_it_loads():
    assert echo("echo", SHORT).loads_code() == PLUGINS
    assert RunCase(options={"worker-cls": "mine.Worker"}).loads_code() == ("--worker-cls",)
    assert MethodSetup("dspark", "dspark").run_case(CACHED).loads_code() == ()
