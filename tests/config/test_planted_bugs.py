"""Each oracle on real vLLM: it fires on a tree with a bug planted in it, and not on the release."""

import pytest

from vllm_harness import Session
from vllm_harness.commands.check import run_check
from vllm_harness.strategies import EngineCase
from vllm_harness.suites.golden.format import read_goldens
from vllm_harness.targets.overlay import edited_target

PLANTED_IN_CONFIG = """

_sound = VllmConfig.__post_init__


def _planted(self):
    seed = self.model_config.seed if self.model_config else 0
    if seed == 101:
        return self.lora_config.max_loras
    assert seed != 102, "seed 102 is not allowed"
    assert seed != 103, "seed 103 is not allowed"
    if seed == 103:
        raise ValueError("seed 103 is not allowed, with or without asserts")
    if seed == 104:
        raise ValueError("This needs eager mode. Please pass --enforce-eager.")
    if seed == 105:
        raise ValueError("This needs slow mode. Please pass --go-slowly.")
    if seed == 106 and not self.model_config.enforce_eager:
        raise ValueError("This seed needs eager mode. Please pass --enforce-eager.")
    if seed in (107, 108):
        self.scheduler_config.stream_interval = 1
    if seed == 108:
        logger.warning("Using a stream interval of 1.")
    if seed == 109:
        self.cache_config.cache_dtype = "auto"
    if self.model_config:
        self.model_config.max_logprobs = min(self.model_config.max_logprobs, 20)
    _sound(self)
    if seed == 109:
        self.cache_config.cache_dtype = "float16"


VllmConfig.__post_init__ = _planted
"""
EDITS = {
    "vllm/config/vllm.py": ("\n_current_vllm_config:", PLANTED_IN_CONFIG + "\n_current_vllm_config:"),
    "vllm/config/attention.py": (
        "    flash_attn_version:",
        "    planted_depth: Literal[7, 9] = 7\n    flash_attn_version:",
    ),
    "vllm/utils/argparse_utils.py": (
        "in config.items():",
        "in config.items():\n            if value == 110:\n                continue",
    ),
    # Far from where upstream had it, and in other words.
    "vllm/v1/worker/gpu/spec_decode/__init__.py": (
        "    if qualname is None:",
        '    if speculative_config.method == "dspark" and speculative_config.num_speculative_tokens < 5:\n'
        '        raise RuntimeError("too few")\n    if qualname is None:',
    ),
}


@pytest.fixture(scope="module")
def planted(pinned_target):
    texts = {}
    for file, (old, new) in EDITS.items():
        text = (pinned_target.package.parent / file).read_text()
        assert old in text, file
        texts[file] = text.replace(old, new, 1)
    with Session(edited_target(pinned_target, texts), jobs=1) as session:
        yield session


def seeded(seed, upto="config", via="flags", **options):
    return EngineCase(options={"seed": seed, **options}, upto=upto, via=via)


@pytest.mark.parametrize(
    ("case", "kind", "words"),
    [
        (seeded(101), "crash", "AttributeError"),
        (seeded(102), "assert-guard", "seed 102"),
        (seeded(104), "bad-advice", "the refusal is the same"),
        (seeded(105), "bad-advice", "no flag --go-slowly"),
        (seeded(107, **{"stream-interval": 4}), "ignored-option", "silently uses 1"),
        (seeded(0, **{"max-logprobs": 64}), "ignored-option", "silently uses 20"),
        (seeded(110, via="yaml"), "inconsistent", "model_config.seed is 0, not 110"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_oracle_fires_on_a_planted_bug_alone(planted, pinned, case, kind, words):
    (violation,) = planted.judge("config", case)
    assert violation.kind == kind
    assert words in violation.message
    assert pinned.judge("config", case) == []


@pytest.mark.parametrize(
    "case",
    [
        seeded(103),
        seeded(106),
        seeded(108, **{"stream-interval": 4}),
        seeded(
            0,
            **{
                "compilation-config.prefill_cudagraph_capture_token_sizes": [2],
                "compilation-config.max_prefill_cudagraph_capture_tokens": 3,
            },
        ),
        seeded(
            0,
            **{"max-num-batched-tokens": 1, "compilation-config.max_prefill_cudagraph_capture_tokens": 12500},
        ),
        seeded(0, **{"kernel-config.moe_backend": "triton", "moe-backend": "deep_gemm"}),
    ],
    ids=[
        "a raise behind the assert",
        "advice that works",
        "an override with a warning",
        "a maximum that is not reached",
        "a maximum that is not reached alone either",
        "a setting given twice",
    ],
)
def test_sound_neighbours_of_those_bugs_are_quiet(planted, case):
    assert planted.judge("config", case) == []


def test_a_rule_sees_what_validation_let_through(planted, pinned):
    (violation,) = planted.judge("config", seeded(109, upto="build"))
    assert (violation.kind, violation.signature) == ("fail-open", "cache_has_the_models_dtype")
    assert pinned.judge("config", seeded(109, upto="build")) == []


def test_a_new_option_is_searched_with_no_change_here(planted):
    assert planted.suite("config").space.values("attention-config.planted_depth") == (9,)


def test_a_dspark_check_put_back_anywhere_fails_its_golden(planted):
    golden = [golden for golden in read_goldens() if golden.name == "dspark-short-draft"]
    report = run_check(planted, ["golden"], golden)
    assert report.exit_status == 1
    assert "at build: RuntimeError: too few" in report.findings[0].summary
