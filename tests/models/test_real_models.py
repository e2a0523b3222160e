"""The suite and `try`, on real vLLM."""

import json
import re

import pytest

from vllm_harness.cli.try_command import serve_case
from vllm_harness.commands.trying import run_try
from vllm_harness.reports.memory import memory_notes
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.strategies.models.deriving import compared_case, derived_case, other_paths

MODELS = "vllm/model_executor/models"
EDITS = {
    f"{MODELS}/qwen3_moe.py": ("self.k_norm(k_by_head)", "k_by_head"),
    f"{MODELS}/granite.py": ("self.kv_size, self.kv_size]", "self.kv_size, self.kv_sise]"),
    f"{MODELS}/granitemoe.py": ("hidden_states * self.residual_mult", "hidden_states / self.residual_mult"),
    f"{MODELS}/gpt2.py": (
        "        self.make_empty_intermediate_tensors = make_",
        "        self.ln_f.bias.weight_loader = lambda *_: None\n"
        "        self.make_empty_intermediate_tensors = make_",
    ),
}
GIB = 1 << 30


def case_of(session, name, make=derived_case):
    return make(*session.suite("models").catalogue.described([name]))


# gpt-oss converts its rotary table during the profile run, and Mamba 2's config holds an infinity.
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss", "Mamba2", "DeepseekV32", "Glm4Moe"])
def test_a_sound_model_agrees_with_transformers(pinned, family):
    trial, violations = pinned.examine("models", case_of(pinned, f"{family}ForCausalLM", compared_case))
    assert (trial.outcome.verdict, violations) == ("accepted", [])
    assert trial.outcome.facts["gaps"]["reference"]["rows"] > 50


@pytest.mark.parametrize("name", ["Qwen3VLForConditionalGeneration", "InternVLChatModel"])
def test_a_model_with_a_tower_takes_an_image_through_made_up_parts(pinned, name):
    trial, violations = pinned.examine("models", case_of(pinned, name))
    assert (trial.outcome.verdict, violations) == ("accepted", [])
    assert trial.outcome.facts["traffic"]["images"]


def test_a_draft_serves_beside_its_host(pinned):
    case = case_of(pinned, "Eagle3Qwen3ForCausalLM")
    outcome = pinned.examine("models", case)[0].outcome
    assert (case.model_config["architectures"], outcome.verdict) == (["Qwen3ForCausalLM"], "accepted")
    assert outcome.facts["traffic"]["drafts accepted"]


@pytest.mark.parametrize(("gpus", "verdict"), [(1, "refused"), (4, "accepted")])
def test_weights_as_large_as_a_70b_llamas_fit_four_gpus_and_not_one(pinned, tmp_path, gpus, verdict):
    sizes = {"num_hidden_layers": 8, "hidden_size": 8192, "intermediate_size": 356352}
    (tmp_path / "config.json").write_text(json.dumps(PROFILES["dense"] | sizes))
    case = serve_case([str(tmp_path), "-tp", str(gpus), "--enforce-eager"], upto="compile")
    report, outcome = run_try(pinned, case)
    assert (outcome.verdict, report.findings) == (verdict, [])
    assert report.extra["memory"]["weights"] == pytest.approx(131 * GIB / gpus, rel=0.02)
    assert "as an estimate" in next(memory_notes(case, outcome))


@pytest.mark.parametrize(
    ("name", "make", "severity", "told"),
    [
        ("GraniteForCausalLM", derived_case, "outage", "kv_sise"),
        ("Qwen3MoeForCausalLM", compared_case, "wrong-output", "vLLM and transformers differ"),
        ("GPT2LMHeadModel", compared_case, "wrong-output", "never filled transformer.ln_f.bias"),
    ],
)
def test_check_runs_an_edited_model_and_finds_its_fault(planted, name, make, severity, told):
    assert name in planted.suite("models").catalogue.changed(planted.target.base, planted.target)
    case = case_of(planted, name, make)
    assert case in planted.suite("models").check_cases()
    (violation,) = planted.judge("models", case)
    assert (violation.severity, told in violation.message) == (severity, True), violation


def test_a_fault_behind_a_factor_of_one_shows_in_a_variant(planted):
    *_, variant = case_of(planted, "GraniteMoeForCausalLM", other_paths)
    assert variant in planted.suite("models").check_cases()
    assert planted.judge("models", case_of(planted, "GraniteMoeForCausalLM", compared_case)) == []
    assert [violation.severity for violation in planted.judge("models", variant)] == ["wrong-output"]


def test_a_key_that_vllm_ignores_is_a_finding_unless_the_base_ignores_it_too(pinned, planted):
    variant = case_of(pinned, "CohereForCausalLM", compared_case).with_config({"tie_word_embeddings": False})
    assert [violation.kind for violation in pinned.judge("models", variant)] == ["mismatch"]
    trial, violations = planted.examine("models", variant)
    assert (trial.outcome.verdict, violations) == ("unsupported", [])
    assert "(tie_word_embeddings = false)" in trial.outcome.message
    assert any(re.match(gap.cause, trial.outcome.message) for gap in pinned.suite("models").expected_gaps())
