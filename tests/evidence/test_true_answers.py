"""Commands for which the harness itself could be the cause of a wrong answer."""

import json
import re

import pytest

from vllm_harness.cli.try_command import serve_case
from vllm_harness.commands.trying import run_try
from vllm_harness.files.known import built_in_list, read_known
from vllm_harness.reports.memory import memory_notes
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.strategies.engine.runs import run_case

KNOWN = read_known(built_in_list())
LLAMA_8B = PROFILES["dense"] | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}


def tried(session, *words, upto="config", **fields):
    return run_try(session, serve_case(list(map(str, words)), upto=upto, **fields), known=KNOWN)


@pytest.mark.parametrize(
    ("text", "flags", "known"),
    [
        ("enable-prefix-caching: false\nmax_num_seqs: 4", [], [True]),
        ("enable-prefix-caching: false", ["--no-enable-prefix-caching"], []),
        ("enable-prefix-caching: true\nheadless: false\nenforce-eager: false\nport: 9000", [], []),
    ],
)
def test_what_vllm_drops_from_a_config_file_is_reported(pinned, tmp_path, text, flags, known):
    (file := tmp_path / "serve.yaml").write_text(text)
    report, _ = tried(pinned, "dense", "--config", file, *flags)
    assert ([finding.known for finding in report.findings], report.exit_status) == (known, len(known))


@pytest.mark.parametrize(
    ("encoding", "verdict"), [("utf-8", "accepted"), ("utf-8-sig", "refused"), ("utf-16", "refused")]
)
def test_vllm_gets_a_config_as_it_was_saved(pinned, tmp_path, encoding, verdict):
    (tmp_path / "config.json").write_text(json.dumps(PROFILES["dense"], indent=1), encoding, newline="\r\n")
    report, outcome = tried(pinned, tmp_path)
    assert (outcome.verdict, report.findings) == (verdict, [])


def test_vllm_gets_a_yaml_file_in_its_encoding(pinned, tmp_path):
    (file := tmp_path / "serve.yaml").write_text("max-num-seqs: 4", "utf-16")
    assert "decode" in tried(pinned, "dense", "--config", file)[1].message


def test_an_error_from_a_kernel_that_never_ran_is_no_finding(pinned):
    report, outcome = tried(pinned, "moe", "--enable-lora", upto="serve", gpu="B200")
    assert (outcome.verdict in ("accepted", "unsupported"), report.findings) == (True, [])


def test_made_up_scales_are_positive(pinned):
    quantized = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    case = EngineCase("dense", quantized, options={"kv-cache-dtype": "fp8"}, upto="compile")
    assert (pinned.run(case).verdict, pinned.run(case.replace(upto="build")).verdict) == ("accepted",) * 2


def test_the_cache_is_as_large_as_vllm_finally_makes_it(pinned):
    case = EngineCase("llama-8b", LLAMA_8B, options={"max-model-len": 8192}, gpu="A10G", upto="compile")
    outcome = pinned.run(case)
    cache, blocks = (
        outcome.facts["memory"]["kv_cache"],
        outcome.facts["settings"]["cache_config.num_gpu_blocks"],
    )
    assert cache == pytest.approx(
        blocks * outcome.facts["settings"]["cache_config.block_size"] * 32 * 2 * 8 * 128 * 2, rel=0.005
    )
    longer = case.with_options({"max-model-len": outcome.facts["kv_cache_tokens"] + 2048})
    refused = pinned.run(longer)
    assert refused.verdict == "refused"
    assert re.search(r"0\.\d GiB short", "".join(memory_notes(longer, refused)))
    assert pinned.run(longer.replace(gpu_memory_mib=32 << 10)).verdict == "accepted"


def test_we_cause_no_warning_even_on_a_worker_that_has_served_before(pinned):
    outcomes = [pinned.run(EngineCase(upto="compile")) for _ in range(2)]
    warnings = [text for outcome in outcomes for text in outcome.warnings]
    assert [text for text in warnings if re.search("raw prompts|corrupted|`spawn`", text)] == []


def test_a_request_may_be_held_to_some_tokens_of_our_tokenizer(pinned):
    case = run_case(EngineCase(), "interleaved")
    assert pinned.verdict_on(case).verdict == "accepted"
