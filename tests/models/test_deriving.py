"""Derived configs keep a model's structure, and their failures prove nothing by themselves."""

import dataclasses
import re

import hypothesis
import pytest

from vllm_harness.records.outcome import ErrorSite, Outcome
from vllm_harness.strategies.models.case import Architecture
from vllm_harness.strategies.models.deriving import compared_case, derived_case, obstacle
from vllm_harness.strategies.models.drafts import host_of
from vllm_harness.strategies.models.strategies import model_cases, model_variants
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.suites.models.oracles import established
from vllm_harness.suites.models.plan import ModelsSuite

NEW = Architecture(
    "NewForCausalLM",
    "text",
    in_transformers=True,
    config_class="NewConfig",
    defaults={
        "num_hidden_layers": 48,
        "layer_types": ["linear", "linear", "full"] * 16,
        "first_k_dense_replace": 3,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "num_experts": 256,
        "moe_intermediate_size": 2048,
        "vocab_size": 150_000,
        "eos_token_id": [149_999],
    },
)
CASE = derived_case(NEW)
SERVES = Outcome("accepted", "serve")


def crash(message="RuntimeError: shapes differ"):
    return Outcome("crashed", "serve", message, ErrorSite("Error", "vllm/new.py", "forward"))


def test_each_kind_of_layer_and_the_ratio_of_heads_are_kept():
    config = CASE.model_config
    assert config["layer_types"] == ["linear", "linear", "full", "linear"]
    assert config["num_hidden_layers"] == 4
    assert (config["num_attention_heads"], config["num_key_value_heads"], config["num_experts"]) == (
        32,
        8,
        256,
    )
    assert config["eos_token_id"][0] < config["vocab_size"] < 150_000


def test_the_compared_config_keeps_its_head_size_and_its_groups():
    config = compared_case(NEW).model_config
    assert config["hidden_size"] // config["num_attention_heads"] == 128
    assert 1 < config["num_key_value_heads"] < config["num_attention_heads"] < 32


def test_an_architecture_with_no_class_gets_the_keys_that_it_reads():
    config = derived_case(Architecture("OwnForCausalLM", "text", reads=("num_experts",))).model_config
    assert config["num_experts"] > 1
    assert "n_routed_experts" not in config
    assert obstacle(Architecture("OwnForConditionalGeneration", "multimodal"))


@hypothesis.given(model_cases(architectures=[NEW]))
def test_options_are_tried_at_published_widths_and_shrink_away(case):
    assert case.model_config["moe_intermediate_size"] == 2048
    assert case.model_config["num_hidden_layers"] == 4 * case.options.get("pipeline-parallel-size", 1)
    assert not case.is_plain
    assert next(case.simpler()).options == CASE.options


IDLE = {"residual_multiplier": 1.0, "n_shared_experts": 0, "attention_bias": False, "rope_scale": 1.0}


@hypothesis.given(model_variants(architectures=[dataclasses.replace(NEW, defaults=NEW.defaults | IDLE)]))
def test_a_variant_moves_what_the_defaults_leave_idle_and_says_so(case):
    moved = {key for key, value in IDLE.items() if case.model_config[key] != value}
    assert set() < moved == set(case.varied) <= set(IDLE) - {"rope_scale"}
    assert case.upto == "run"
    assert all(key in case.describe() for key in moved)


@pytest.mark.parametrize(
    ("outcome", "is_expected"),
    [(crash(), True), (Outcome("unsupported", "serve", "the harness failed: KeyError"), False)],
)
def test_a_variant_is_excused_only_for_the_causes_that_any_derived_config_is(outcome, is_expected):
    gap = established(CASE.with_config({"attention_bias": True}), outcome, None, None)
    expected = ModelsSuite(SuiteOptions(), None).expected_gaps()
    assert any(re.match(item.cause, gap.message) for item in expected) == is_expected


@pytest.mark.parametrize(
    ("outcome", "base", "verdict"),
    [
        (crash(), None, "unsupported"),
        (crash(), crash(), "unsupported"),
        (crash(), SERVES, "crashed"),
        (crash("AttributeError: 'NewConfig' object has no attribute 'width'"), None, "unsupported"),
        (crash("AttributeError: 'NoneType' object has no attribute 'shape'"), None, "unsupported"),
        (crash("AttributeError: 'WhisperProcessor' object has no attribute 'audio'"), None, "unsupported"),
        (crash("AttributeError: 'NewMultiModalProcessor' object has no attribute 'infp'"), None, "crashed"),
        (crash("AttributeError: 'NewAttention' object has no attribute 'kv_sise'"), None, "crashed"),
        (SERVES, crash(), "accepted"),
    ],
)
def test_a_failure_stands_only_if_the_config_cannot_be_its_cause(outcome, base, verdict):
    assert established(CASE, outcome, lambda _: outcome, base and (lambda _: base)).verdict == verdict


@pytest.mark.parametrize(("plain", "verdict"), [(SERVES, "crashed"), (crash(), "unsupported")])
def test_an_option_is_blamed_only_if_the_model_serves_without_it(plain, verdict):
    case = CASE.with_options({"enable-lora": True})
    assert established(case, crash(), lambda _: plain, None).verdict == verdict


@pytest.mark.parametrize(
    ("draft", "host"),
    [
        ("NewMTPModel", "NewForCausalLM"),
        ("Eagle3NewMoe", "NewMoeForCausalLM"),
        ("DFlashDraft", "Qwen3ForCausalLM"),
    ],
)
def test_a_drafts_name_tells_its_host(draft, host):
    assert host_of(draft, ["NewMoeForCausalLM", "NewForCausalLM", "OldForCausalLM"]) == host


@pytest.mark.parametrize(("loaded", "verdict"), [("Eagle3New", "accepted"), ("Eagle3Old", "unsupported")])
def test_a_draft_counts_only_if_it_is_the_one_that_vllm_loaded(loaded, verdict):
    case = derived_case(dataclasses.replace(NEW, name="Eagle3New", kind="draft", host=NEW.name))
    assert case.is_plain
    assert (case.target_json["architectures"], case.draft_json["architectures"]) == (
        [NEW.name],
        ["Eagle3New"],
    )
    facts = {"settings": {"speculative_config.draft_model_config.architecture": loaded}}
    assert established(case, Outcome("accepted", "serve", facts=facts), None, None).verdict == verdict


@pytest.mark.parametrize(
    ("name", "expected"), [("Other", True), ("Asked", False), ("Qwen3ForCausalLM", False)]
)
def test_a_gap_is_not_excused_in_the_spread_or_in_what_was_asked_for(name, expected):
    suite = ModelsSuite(SuiteOptions(models=("Asked",)), None)
    cause = established(CASE.replace(model=name), crash(), None, None).message
    assert any(re.match(gap.cause, cause) for gap in suite.expected_gaps()) == expected
