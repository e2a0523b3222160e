"""`try` sends the names, shapes and dtypes of a checkpoint or an adapter through vLLM's own loader."""

import json
import math
import struct
from functools import partial
from pathlib import Path

import pytest

from vllm_harness.cli.try_command import architecture_case, serve_case
from vllm_harness.commands.exercising import not_exercised, with_exercises
from vllm_harness.commands.trying import run_try
from vllm_harness.errors import HarnessError
from vllm_harness.strategies.engine.carried import unpacked
from vllm_harness.strategies.engine.outlines import write_outlined
from vllm_harness.strategies.engine.profiles import PROFILES

CONFIG = PROFILES["dense"] | {"num_hidden_layers": 1}
LAYER = "model.layers.0"
SHAPES = {
    **dict.fromkeys(("model.embed_tokens", "lm_head", f"{LAYER}.self_attn.q_proj"), (1024, 256)),
    **{f"{LAYER}.self_attn.{name}_proj": (512, 256) for name in "kv"},
    **{f"{LAYER}.mlp.{name}_proj": (1024, 256) for name in ("gate", "up")},
    **dict.fromkeys((f"{LAYER}.self_attn.o_proj", f"{LAYER}.mlp.down_proj"), (256, 1024)),
    **dict.fromkeys(("model.norm", f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm"), (256,)),
}


def safetensors(shapes):
    header, end = {"__metadata__": {"note": "a private remark"}}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + b"\x3c" * end


@pytest.fixture
def model(tmp_path):
    def write(content):
        (folder := tmp_path / "model").mkdir()
        (folder / "config.json").write_text(json.dumps(CONFIG))
        (folder / "model.safetensors").write_bytes(content)
        return str(folder)

    return write


def test_a_case_carries_the_header_and_neither_values_nor_metadata(model, tmp_path):
    case = serve_case([folder := model(content := safetensors(SHAPES))])
    write_outlined(
        copy := tmp_path / "copy", outline := unpacked(case.model_files["model.safetensors.outline"])
    )
    assert (copy.stat().st_size, b"lm_head.weight" in outline) == (len(content), True)
    assert (b"private" in outline, b"\x3c\x3c" in outline, case.loads_code()) == (False, False, ())
    assert serve_case([folder, "--load-format", "dummy"]).model_files == {}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"not a checkpoint", "header"),
        (safetensors(SHAPES)[:-10], "header"),
        (
            safetensors({name: shape for name, shape in SHAPES.items() if name != "model.norm"}),
            "model.norm.weight",
        ),
        (safetensors(SHAPES | {"model.extra": (4,)}), "extra"),
        (safetensors(SHAPES | {"model.norm": (255,)}), "255"),
    ],
    ids=["corrupt", "cut short", "missing", "unexpected", "misshapen"],
)
def test_a_bad_checkpoint_gives_vllms_own_error(pinned, model, content, words):
    report, outcome = run_try(pinned, serve_case([model(content)], upto="build"))
    assert (report.exit_status, outcome.stage, words in outcome.message) == (1, "build", True), (
        outcome.message
    )
    assert report.extra["weights"] == "headers"


def test_a_plain_mtp_head_that_the_quantization_does_not_exempt_fails_to_load(pinned, model):
    """As in upstream's 53387."""
    folder = model(safetensors({"mtp.fc": (256, 512)}))
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    settings["ignore"] = ["lm_head", r"re:model\..*"]
    Path(folder, "config.json").write_text(json.dumps(PROFILES["hybrid"] | {"quantization_config": settings}))
    flags = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}']
    _, outcome = run_try(pinned, serve_case([folder, *flags], upto="build"))
    assert (outcome.verdict, "fc.weight" in outcome.message) == ("refused", True), outcome.message


def test_a_model_that_takes_audio_is_sent_some(pinned):
    words, derive = (
        ["Qwen2AudioForConditionalGeneration", "--enforce-eager"],
        partial(architecture_case, pinned, "H100"),
    )
    case = serve_case(words, upto="serve", derive=derive)
    _, outcome = run_try(pinned, case)
    assert {name for name in outcome.facts["traffic"] if "requests with" in name} == {"requests with audio"}


def test_a_good_one_serves_and_what_no_request_used_is_listed(pinned, model):
    flags = "--enforce-eager --enable-sleep-mode --max-model-len 200 --reasoning-parser qwen3 --port 8001"
    report, _ = run_try(pinned, serve_case([model(safetensors(SHAPES)), *flags.split()], upto="serve"))
    assert (report.exit_status, report.extra["weights"]) == (0, "headers")
    assert report.extra["not_exercised"] == ["--reasoning-parser", "--port"]


@pytest.mark.parametrize(("wrapped", "is_idle"), [("down_proj", False), ("qkv_proj", True)])
def test_an_adapter_that_no_layer_takes_is_seen(pinned, tmp_path, wrapped, is_idle):
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    flags = [
        "--enforce-eager",
        "--enable-lora",
        "--lora-target-modules",
        wrapped,
        "--lora-modules",
        f"a={tmp_path}",
    ]
    report, outcome = run_try(pinned, serve_case(["dense", *flags], upto="serve"))
    assert (report.exit_status, outcome.facts["idle_adapters"]) == (int(is_idle), ["a"] * is_idle)


def test_an_option_counts_as_used_only_if_the_traffic_shows_it():
    case = with_exercises(
        serve_case(["dense", "--kv-offloading-size", "1", "--no-enable-lora"], upto="serve")
    )
    assert case.exercises == ("reset-prefix-cache",)
    assert not_exercised(case, {"traffic": {"decodes": 3}}) == ["--kv-offloading-size"]
    assert not_exercised(case, {"traffic": {"loads from the KV connector": 1}}) == []


def test_real_weights_need_a_checkpoint():
    with pytest.raises(HarnessError, match="needs a checkpoint"):
        serve_case(["dense"], real_weights=True)
