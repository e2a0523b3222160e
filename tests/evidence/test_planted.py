"""Faults planted in real vLLM, and what a user is told of them. VLLM_FAULT says which is on."""

import pytest

from vllm_harness.cli.try_command import serve_case
from vllm_harness.commands.trying import architecture_case, run_try
from vllm_harness.files.known import built_in_list, read_known
from vllm_harness.reports.verdict import verdict_lines
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.odd_configs import marked_if_odd
from vllm_harness.strategies.engine.runs import run_case
from vllm_harness.strategies.models.deriving import compared_case

KNOWN = read_known(built_in_list())
ON = '__import__("os").environ.get("VLLM_FAULT")'
VALIDATE = '        self._validate_model_input(decoder_input, prompt_type="decoder")'
EDITS = {
    "vllm/v1/engine/input_processor.py": (
        VALIDATE,
        f"""{VALIDATE}
        if {ON} == "prompt" or ({ON} == "image" and decoder_input["type"] == "multimodal"):
            raise ValueError("This cannot be served")""",
    ),
    "vllm/v1/worker/gpu/input_batch.py": (
        "        seq_lens.shape[0],\n",
        f'        seq_lens.shape[0] + 1000 * ({ON} == "store"),\n',
    ),
    "vllm/model_executor/models/qwen3.py": (
        "self.scaling = self.head_dim**-0.5",
        f'self.scaling = self.head_dim**-0.5 * (10 if {ON} == "scale" else 1); {ON} != "crash" or [][0]',
    ),
}


def tried(session, case, fault, generate=False):
    case = case.replace(env={"VLLM_FAULT": fault})
    report, outcome = run_try(session, case, generate=generate, known=KNOWN)
    return report, "\n".join(text for text, _ in verdict_lines(report, case, outcome))


@pytest.mark.parametrize(
    ("fault", "model", "upto"),
    [("prompt", "dense", "serve"), ("prompt", "dense", "run"), ("image", "multimodal", "serve")],
)
def test_a_request_that_is_refused_for_no_reason_is_a_finding(planted, fault, model, upto):
    report, _ = tried(planted, EngineCase(model, upto=upto), fault)
    assert ["This cannot be served" in finding.summary for finding in report.new_findings] == [True]


def test_a_request_that_the_command_rules_out_is_no_finding(planted):
    report, text = tried(planted, serve_case(["dense", "--max-logprobs", "0"], upto="serve"), "none")
    assert (report.exit_status, "a request was turned away" in text) == (0, True)


@pytest.mark.parametrize(("fault", "kinds"), [("store", ["out-of-bounds"]), ("none", [])])
def test_the_models_suite_reads_the_fault_log(planted, fault, kinds):
    case = architecture_case(planted, "H100", "Qwen3ForCausalLM", 1).replace(upto="serve")
    assert [finding.kind for finding in tried(planted, case, fault)[0].findings] == kinds


def test_a_lost_reference_is_no_pass(planted):
    rope = {"rope_parameters": {"rope_type": "ntk", "factor": 2.0, "rope_theta": 10000.0}}
    case = run_case(EngineCase(), "qwen3")
    report, text = tried(planted, case.replace(model_config=case.model_config | rope), "scale")
    assert (report.exit_status, report.extra["verdict"]) == (2, "unsupported")
    assert "no evidence of a comparison with transformers: transformers fails" in text


def test_wrong_output_is_the_headline_and_the_weights_are_called_made_up(planted):
    report, text = tried(planted, run_case(EngineCase(), "qwen3"), "scale")
    assert text.splitlines()[2].startswith("wrong output: ")
    assert ("accepted" in text, "the weights are made up" in text) == (False, True)
    assert report.extra["weights"] == "made up"


def test_a_mismatch_in_a_sweep_needs_no_base_to_be_a_finding(planted, monkeypatch):
    suite = planted.suite("models")
    monkeypatch.setattr(suite, "run_on_base", None)
    case = compared_case(*suite.catalogue.described(["Qwen3ForCausalLM"]))
    case = case.replace(like_a_checkpoint=False, env={"VLLM_FAULT": "scale"})
    assert [violation.kind for violation in planted.judge("models", case)] == ["mismatch"]


def test_only_the_search_excuses_a_config_as_odd(planted):
    case = EngineCase("qwen3", {"rms_norm_eps": 1e-5}, env={"VLLM_FAULT": "crash"})
    assert [violation.kind for violation in planted.judge("config", case)] == ["crash"]
    assert planted.judge("config", marked_if_odd(case)) == []
