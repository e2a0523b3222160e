"""The `serve` stage: real vLLM on the software GPU."""

import shlex

import pytest

from vllm_harness.cli.try_command import serve_case
from vllm_harness.commands.trying import run_try
from vllm_harness.reports.verdict import verdict_lines

TRITON = "--attention-backend TRITON_ATTN"
EAGLE = """--speculative-config '{"method": "eagle", "model": "small", "num_speculative_tokens": 3}'"""


def served(session, command, **fields):
    trial, violations = session.examine("config", serve_case(shlex.split(command), upto="serve", **fields))
    assert (trial.outcome.verdict, trial.outcome.message, violations) == ("accepted", "", [])
    return trial.outcome.facts


def test_try_traces_and_serves_and_says_what_ran(pinned):
    case = serve_case(["dense"], upto="serve", traced=True)
    report, outcome = run_try(pinned, case)
    assert (outcome.verdict, outcome.stage, report.exit_status) == ("accepted", "serve", 0)
    assert set(outcome.facts["traffic"]) >= {
        "prefill chunks",
        "decodes",
        "mixed batches",
        "prefix-cache hits",
    }
    assert "_vllm_fa3_C::fwd" in outcome.facts["operators"]
    assert any(name.endswith("_penalties_kernel") for name in outcome.facts["launches"])
    (line,) = (text for text, _ in verdict_lines(report, case, outcome) if "Did not run" in text)
    ran, missed = line.split("Did not run")
    assert "Dynamo" in ran and "batch sizes" in ran and "Inductor" in missed and "FlashInfer" in missed


@pytest.mark.parametrize(
    ("command", "met"),
    [
        ("multimodal", "images"),
        ("pooling", "prefills"),
        ("hybrid", "decodes"),
        ("mla -tp 2 --decode-context-parallel-size 2", "decodes"),
        ("moe -dp 2 --enable-expert-parallel", "decodes"),
        ("dense -pp 2", "decodes"),
        (f"dense {EAGLE}", "drafts accepted"),
        (f"dense {EAGLE}", "drafts rejected"),
    ],
)
def test_requests_meet_what_the_model_has(pinned, command, met):
    assert served(pinned, command)["traffic"][met] > 0


def test_triton_attention_is_compiled_for_the_gpu(pinned):
    assert 0 < served(pinned, f"dense {TRITON}")["shared_memory"]["kernel_unified_attention"] <= 232448


def test_sampling_graph_sizes_leaves_the_config_as_it_was(pinned):
    name = "compilation_config.cudagraph_capture_sizes"
    configured = pinned.run(serve_case(["dense"], upto="config")).facts["settings"][name]
    facts = served(pinned, "dense")
    assert facts["sampled"] and facts["settings"][name] == configured


def test_a_cache_too_small_is_refused_though_a_forward_pass_came_first(pinned):
    outcome = pinned.run(serve_case(["dense", "--kv-cache-memory-bytes", "100000"], upto="serve"))
    assert (outcome.verdict, outcome.stage) == ("refused", "build")


def test_nccl_is_there_for_the_communicator_that_asks_for_it(pinned):
    command = "moe -tp 2 --enable-expert-parallel --enable-eplb --eplb-config.communicator pynccl"
    outcome = pinned.run(serve_case([*command.split(), "--eplb-config.use_async", "false"]))
    assert (outcome.verdict, outcome.message) == ("accepted", "")


def test_the_extensible_cache_is_not_left_off(pinned):
    outcome = pinned.run(serve_case(["dense"]))
    assert outcome.facts["settings"]["cache_config.enable_extensible_kv_cache"] is True


@pytest.mark.parametrize("gpu", ["L40S", "B200"])
def test_a_gpu_with_kernels_of_its_own_serves(pinned, gpu):
    assert served(pinned, "dense --enforce-eager", gpu=gpu)["traffic"]["decodes"] > 0


def test_a_connector_is_refused_a_layout_that_the_extensible_cache_cannot_give_it(pinned):
    connector = '{"kv_connector": "ExampleConnector", "kv_role": "kv_both"}'
    case = serve_case(["dense", "--kv-transfer-config", connector], ["VLLM_KV_CACHE_LAYOUT=LHBNC"])
    without = case.with_options({"enable-extensible-kv-cache": False})
    assert [pinned.run(item).verdict for item in (case, without)] == ["refused", "accepted"]


def test_an_outage_stands_though_a_deeper_model_would_be_refused_first(pinned):
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": 64}
    case = serve_case(["hybrid", "--gdn-prefill-backend=triton"], upto="compile")
    (violation,) = pinned.judge("config", case.replace(model_config=heads))
    assert (violation.kind, "(4, 65536, 1)" in violation.message) == ("fail-open", True)
