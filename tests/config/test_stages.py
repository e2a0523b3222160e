"""The simulated GPU under real vLLM."""

import dataclasses
import random
import shlex

import pytest

from vllm_harness.cli.try_command import serve_case
from vllm_harness.commands.check import run_check
from vllm_harness.commands.trying import run_try
from vllm_harness.strategies import EngineCase
from vllm_harness.strategies.engine import corpus as engine_corpus
from vllm_harness.strategies.engine.profiles import TARGETS
from vllm_harness.suites.golden.format import Check, Expectation, Golden

ORDINARY_COMMANDS = [
    "dense --dtype auto --api-key token-abc123 --port 8001",
    "dense --tensor-parallel-size 4 --max-model-len 2k",
    "dense -tp 4 -pp 2 --gpu-memory-utilization 0.85",
    "dense --enforce-eager --max-num-seqs 16 --no-enable-prefix-caching",
    "dense --kv-cache-dtype fp8 --max-num-batched-tokens 4096",
    "qwen3 --quantization fp8 -O3 --reasoning-parser qwen3",
    "dense --enable-lora --max-lora-rank 64 --max-loras 4",
    "dense --enable-auto-tool-choice --tool-call-parser llama3_json --served-model-name mine",
    """dense --compilation-config '{"cudagraph_capture_sizes": [1, 2, 4, 8]}'""",
    "dense --attention-backend FLASHINFER --async-scheduling",
    """dense --speculative-config '{"method": "ngram", "num_speculative_tokens": 5}'""",
    """dense --speculative-config '{"model": "eagle3", "method": "eagle3", "num_speculative_tokens": 2}'""",
    """mla -tp 8 --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'""",
    "mla -tp 8 --decode-context-parallel-size 8 --trust-remote-code",
    "moe --data-parallel-size 4 --enable-expert-parallel",
    "moe -tp 8 -pp 2 --nnodes 2 --node-rank 0 --master-addr 127.0.0.1",
    """multimodal --limit-mm-per-prompt '{"image": 2}' --mm-processor-cache-gb 0""",
    "pooling --runner pooling",
    "gptq --dtype half --cpu-offload-gb 4",
    "hybrid -tp 2 --enable-prefix-caching --generation-config vllm",
]
DENSE_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}


@pytest.mark.parametrize("command", ORDINARY_COMMANDS)
def test_an_ordinary_command_gives_no_finding(pinned, command):
    report, outcome = run_try(pinned, serve_case(shlex.split(command), upto="build"))
    assert (outcome.verdict, outcome.message, report.findings) == ("accepted", "", [])
    assert report.exit_status == 0


@pytest.mark.parametrize("model", TARGETS)
def test_every_profile_builds(pinned, model):
    outcome = pinned.run(EngineCase(model=model))
    assert (outcome.verdict, outcome.stage, outcome.message) == ("accepted", "build", "")
    assert outcome.chosen["backend"]


def test_a_rank_holds_its_share_of_the_heads(pinned):
    (layer,) = pinned.run(EngineCase(options={"tensor-parallel-size": 4})).facts["attention"]
    assert (layer["heads"], layer["kv_heads"]) == (4, 2)


def test_a_full_size_model_builds_without_its_weights(pinned):
    outcome = pinned.run(EngineCase(model_config=DENSE_70B | {"head_dim": 128, "vocab_size": 128256}))
    assert outcome.verdict == "accepted"
    assert outcome.facts["weight_bytes"] == pytest.approx(2 * 70.6e9, rel=0.01)


def test_a_block_quantized_671b_model_builds(pinned):
    sizes = {"hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048}
    layers = {"num_hidden_layers": 61, "first_k_dense_replace": 3, "n_routed_experts": 256}
    heads = {"num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536}
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = sizes | layers | heads | {"quantization_config": fp8}
    outcome = pinned.run(EngineCase(model="mla", model_config=config, options={"tensor-parallel-size": 8}))
    assert (outcome.verdict, outcome.message) == ("accepted", "")
    assert outcome.facts["weight_bytes"] == pytest.approx(671e9 / 8, rel=0.05)


@pytest.mark.parametrize(
    ("case", "verdict"),
    [
        (EngineCase(env={"VLLM_BATCH_INVARIANT": "1"}), "accepted"),
        (
            EngineCase(
                model="moe",
                options={"data-parallel-size": 2, "attention-backend": "TRITON_ATTN"},
                upto="compile",
            ),
            "accepted",
        ),
        (EngineCase(model="multimodal", options={"mm-processor-cache-type": "shm"}), "unsupported"),
        (EngineCase(options={"reasoning-parser": "mistral"}, upto="config"), "unsupported"),
    ],
)
def test_what_the_simulation_lacks_is_never_a_crash(pinned, case, verdict):
    assert pinned.run(case).verdict == verdict


def test_the_number_of_gpus_is_the_cases_own(pinned):
    case = EngineCase(options={"tensor-parallel-size": 4}, upto="config")
    assert [pinned.run(case.replace(gpus=gpus)).verdict for gpus in (8, 2, 4)] == [
        "accepted",
        "refused",
        "accepted",
    ]


def test_an_outcome_does_not_depend_on_the_cases_before_it(pinned):
    suite, rng = pinned.suite("config"), random.Random(0)
    cases = rng.sample([case for case in suite.first_configs() if not case.env], 120)
    cases += [case for case in engine_corpus.option_cases(EngineCase(), suite.space) if case.env][::3]
    rng.shuffle(cases)
    in_a_row = [pinned.run(case) for case in cases]
    for case, outcome in list(zip(cases, in_a_row, strict=True))[::3]:
        alone = pinned._pool.run(pinned.worker_for(case), case, 60, fresh=True)
        assert _observable(alone) == _observable(outcome), case.describe()


def _observable(outcome):
    return outcome.verdict, outcome.message, outcome.warnings, outcome.facts.get("settings")


def test_a_golden_that_cannot_be_simulated_is_no_pass(pinned, tmp_path):
    draft = {"speculative-config.model": "nobody/nothing", "speculative-config.num_speculative_tokens": 1}
    check = Check("needs the Hub", EngineCase(options=draft), Expectation(verdict="refused"))
    sound = dataclasses.replace(check, case=EngineCase(upto="config"), expect=Expectation(verdict="accepted"))
    report = run_check(pinned, ["golden"], [Golden("", (sound, check), path=tmp_path / "mine.toml")])
    assert report.goldens[0].status == "unsupported"
    assert report.exit_status == 2


def test_one_cause_has_one_id_whatever_the_value(pinned):
    cases = [EngineCase(options={"compilation-config.cudagraph_mode": word}, upto="config") for word in "xy"]
    first, second = (pinned.judge("config", case)[0].id_for(case) for case in cases)
    assert first == second


def test_one_cause_has_one_id_whatever_the_model(pinned):
    options = {"attention-backend": "FLASHINFER_MLA_SPARSE"}
    cases = [EngineCase(model=model, options=options) for model in ("dense", "qwen3")]
    first, second = (pinned.judge("config", case)[0].id_for(case) for case in cases)
    assert first == second


def test_an_overflow_in_float32_cannot_hide_one_in_float16(pinned):
    cases = [
        EngineCase(model_config={"head_dim": 512}, gpu="T4", options={"dtype": dtype}, upto="compile")
        for dtype in ("float16", "float32")
    ]
    (narrow,), (wide,) = (pinned.judge("config", case) for case in cases)
    assert "shared memory" in narrow.message and "shared memory" in wide.message
    assert narrow.id_for(cases[0]) != wide.id_for(cases[1])


def test_what_the_simulation_overrides_is_not_blamed_on_vllm(pinned):
    trial, violations = pinned.examine("config", EngineCase(options={"load-format": "sharded_state"}))
    assert (trial.outcome.stage, violations) == ("build", [])
    assert trial.outcome.facts["settings"]["load_config.load_format"] == "sharded_state"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, ""),
        ({"data-parallel-size-local": 0}, "must be > 0 in headless mode"),
        ({"data-parallel-size-local": 0, "data-parallel-hybrid-lb": True}, "not applicable in headless mode"),
    ],
)
def test_a_headless_start_runs_its_own_checks(pinned, options, message):
    trial, violations = pinned.examine("config", EngineCase(options={"headless": True, **options}))
    assert (trial.outcome.verdict, violations) == ("refused" if message else "accepted", [])
    assert message in trial.outcome.message


def test_a_warning_about_a_feature_covers_its_options(pinned):
    options = {"enforce-eager": True, "compilation-config.max_cudagraph_capture_size": 8}
    assert pinned.judge("config", EngineCase(options=options, upto="config")) == []


def test_open_defects_are_seen_by_their_oracles(pinned):
    (violation,) = pinned.judge(
        "config", EngineCase(model="mla", options={"speculative-config.method": "mtp"})
    )
    assert (violation.kind, violation.message.split(":")[0]) == ("crash", "TypeError")


def test_one_word_for_a_list_flag_is_a_list_in_python_too(pinned):
    case = EngineCase(options={"ignore-patterns": "original"}, upto="config", via="python")
    trial, violations = pinned.examine("config", case)
    assert (trial.outcome.facts["settings"]["load_config.ignore_patterns"], violations) == (["original"], [])


@pytest.mark.parametrize(("model", "stages"), [("interleaved", 4), ("interleaved", 2)])
def test_every_pipeline_stage_is_built(pinned, model, stages):
    options = {"kv-cache-memory-bytes": 1, "pipeline-parallel-size": stages}
    outcome = pinned.run(EngineCase(model=model, options=options))
    assert (outcome.verdict, outcome.stage) == ("refused", "build")
