"""Each rule on a sound engine's facts, and on the same facts with one thing wrong."""

import copy
from pathlib import Path

import pytest

from vllm_harness import HarnessError, Outcome, Trial
from vllm_harness.records.facts.engine import BuildFacts, ServeFacts
from vllm_harness.strategies import EngineCase
from vllm_harness.suites.config.oracles import rules
from vllm_harness.suites.config.oracles.advice import remedies_in
from vllm_harness.suites.config.oracles.users import load_oracles

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_rules.py"
SOUND = dict.fromkeys(BuildFacts.__required_keys__) | {
    "settings": {
        "model_config.dtype": "bfloat16",
        "model_config.runner_type": "generate",
        "scheduler_config.max_num_seqs": 8,
        "cache_config.block_size": 16,
    },
    "piecewise_capture": True,
    "compiled_submodule": True,
    "breakable_graphs": False,
    "attention": [
        {"backend": "FLASH_ATTN", "heads": 16, "builder_heads": 16, "kv_heads": 8, "cache_format": "auto"}
    ],
}


def trial(gpu="H100", settings=(), layer=(), **facts):
    facts = copy.deepcopy(SOUND) | facts
    facts["settings"].update(settings)
    facts["attention"][0].update(layer)
    return Trial(
        EngineCase(gpu=gpu), Outcome("accepted", "build", chosen={"runner": "V2"}, facts=facts), None
    )


def served(warnings=(), **facts):
    facts = dict.fromkeys(ServeFacts.__required_keys__) | trial().outcome.facts | facts
    return Trial(EngineCase(upto="serve"), Outcome("accepted", "serve", warnings=warnings, facts=facts), None)


BROKEN = {
    rules.named_adapters_take_effect: served(idle_adapters=["a"]),
    rules.speculation_has_a_speculator: trial(settings={"speculative_config.method": "new"}),
    rules.piecewise_capture_has_pieces: trial(compiled_submodule=False),
    rules.cache_has_the_models_dtype: trial(layer={"cache_format": "float16"}),
    rules.gpu_has_the_dtype: trial(gpu="T4"),
    rules.heads_divide: trial(layer={"kv_heads": 3}),
    rules.builders_have_room_for_their_layers: trial(layer={"backend": "TRITON_ATTN", "builder_heads": 8}),
    rules.budgets_admit_a_request: trial(settings={"scheduler_config.max_num_seqs": -1}),
}


def test_an_idle_adapter_that_vllm_warns_of_is_no_finding():
    warned = served(("LoRA module 'down_proj' will be ignored",), idle_adapters=["a"])
    assert [*rules.named_adapters_take_effect(warned), *rules.named_adapters_take_effect(served())] == []


def test_each_rule_is_tested():
    assert set(BROKEN) == set(rules.FAIL_OPEN)


@pytest.mark.parametrize("rule", BROKEN, ids=lambda rule: rule.__name__)
def test_a_rule_fires_on_its_own_fault_alone(rule):
    assert [violation.kind for violation in rule(BROKEN[rule])] == ["fail-open"]
    for other in (trial(), *(broken for owner, broken in BROKEN.items() if owner is not rule)):
        assert not list(rule(other))


def test_breakable_graphs_need_nothing_compiled():
    assert not list(
        rules.piecewise_capture_has_pieces(trial(compiled_submodule=False, breakable_graphs=True))
    )


@pytest.mark.parametrize(
    ("message", "remedies"),
    [
        ("Too old. Re-run with --kv-cache-dtype bfloat16.", ["--kv-cache-dtype bfloat16"]),
        (
            "Set VLLM_SOME_SWITCH=1 or pass --enforce-eager to go on.",
            ["--enforce-eager", "VLLM_SOME_SWITCH=1"],
        ),
        ("No graphs here. Set -cc.cudagraph_mode=NONE.", ["--compilation-config.cudagraph_mode NONE"]),
        ("Please use --no-async-scheduling instead of --fast.", ["--no-async-scheduling"]),
        ("Please set `--kv-cache-dtype` to `auto` or `float16`.", ["--kv-cache-dtype auto"]),
        ("Cannot use --headless with this.", []),
        ("--one is incompatible with --other.", []),
        ("Please pass --trust-remote-code.", []),
    ],
)
def test_remedies_are_read_from_advice_alone(message, remedies):
    assert list(map(str, remedies_in(message))) == remedies


def test_the_example_rule_loads_fires_and_stays_quiet():
    (oracle,) = load_oracles(str(EXAMPLE))
    (violation,) = oracle(trial(settings={"cache_config.block_size": 128}))
    assert "128 tokens" in violation.message
    assert not list(oracle(trial()))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1", "must define ORACLES"),
        ("import nothing_here", "cannot load"),
        ("ORACLES = [lambda t: 1 / 0]", "failed on"),
    ],
)
def test_a_users_broken_oracles_are_blamed_on_their_file(tmp_path, source, cause):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(HarnessError, match=cause):
        list(load_oracles(str(tmp_path / "mine.py"))[0](trial()))
