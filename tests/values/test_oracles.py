"""Each oracle for values fires on a planted fault, and is quiet without it."""

import runpy
from pathlib import Path

import pytest

from vllm_harness import Session
from vllm_harness.records.facts.values import widest
from vllm_harness.strategies import EngineCase, Sampling
from vllm_harness.strategies.engine.factors import TP, Change
from vllm_harness.strategies.engine.requests import Request
from vllm_harness.strategies.engine.runs import (
    CHUNKED,
    EAGER,
    FP8_CACHE,
    HALF,
    LORA,
    UNCACHED,
    run_case,
    serving,
)
from vllm_harness.suites.config.oracles.values import after_an_exercise, with_an_image

FAULTS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/silent_faults.py"))
DENSE, TWO_RANKS = (run_case(EngineCase(), "dense", HALF, change) for change in (Change(), Change({TP: 2})))
INTERLEAVED = run_case(EngineCase(), "interleaved", CHUNKED)
REFERENCE, PREFILL = "vLLM and transformers differ", "decoding and a prefill of the same text differ"
OPTIONS = "options that should change only speed"
UNGROUPED_NORM = """
import torch
from transformers.models.mamba2 import modeling_mamba2

modeling_mamba2.Mamba2RMSNormGated = lambda size, *_, **__: torch.nn.RMSNorm(size)
"""
MISNAMED_WEIGHTS = """
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader as Loader

read = Loader.get_all_weights
Loader.get_all_weights = lambda *given: ((f"x.{name}", weight) for name, weight in read(*given))
"""


@pytest.fixture(scope="module")
def planted(pinned_target):
    with Session(FAULTS["with_faults"](pinned_target), jobs=1) as session:
        yield session


@pytest.mark.parametrize("case", [DENSE, TWO_RANKS, INTERLEAVED], ids=["dense", "two ranks", "interleaved"])
def test_without_a_fault_every_comparison_is_made_and_agrees(planted, case):
    trial, violations = planted.examine("config", case)
    assert (trial.outcome.verdict, violations) == ("accepted", [])
    compared = {name for name, gap in trial.outcome.facts["gaps"].items() if gap["rows"]}
    assert compared == {"reference", "prefill", "greedy", "alone"}


@pytest.mark.parametrize(
    ("fault", "case", "said", "unsaid"),
    [
        ("flash-soft-cap", INTERLEAVED, [REFERENCE, "is layers.0.self_attn"], [PREFILL, OPTIONS]),
        ("decode-position-by-one", DENSE, [PREFILL], []),
        ("flash-neighbours-pages", DENSE, ["alone and among the others"], []),
        ("greedy-token", DENSE, ["misses vLLM's own best"], [REFERENCE]),
        ("stale-graph-lengths", DENSE, [PREFILL], []),
        ("skipped-all-reduce", TWO_RANKS, [REFERENCE, OPTIONS], [PREFILL]),
    ],
)
def test_a_silent_fault_is_wrong_output(planted, fault, case, said, unsaid):
    found = planted.judge("config", case.replace(env={FAULTS["SWITCH"]: fault}))
    [violation] = [item for item in found if item.kind == "mismatch"]  # stale lengths also read out of bounds
    assert violation.severity == "wrong-output"
    assert [words for words in (*said, *unsaid) if words in violation.message] == said


def test_a_block_that_is_read_after_it_was_freed_is_wrong_output(planted):
    across_two_blocks = Request(prompt=74, new=4)  # a block holds 64, and the window 24
    case = run_case(EngineCase(), "sliding", HALF, EAGER, UNCACHED, serving(across_two_blocks))
    assert planted.judge("config", case) == []
    [violation] = planted.judge("config", case.replace(env={FAULTS["SWITCH"]: "window-freed-early"}))
    assert violation.severity == "wrong-output"


def test_what_has_no_reference_is_not_judged(planted):
    case = run_case(EngineCase(), "mla", EAGER, FP8_CACHE, Change({"attention-backend": "FLASHMLA"}))
    trial, violations = planted.examine("config", case)
    assert (trial.outcome.verdict, violations) == ("unsupported", [])
    assert "no reference for" in trial.outcome.message


def test_a_reference_that_norms_across_groups_is_not_trusted(pinned, tmp_path):
    (old := tmp_path / "old_transformers.py").write_text(UNGROUPED_NORM)
    mamba = run_case(EngineCase(), "mamba", HALF, CHUNKED)
    assert pinned.run(mamba).facts["no_reference"] == ""
    trial, violations = pinned.examine("config", mamba.replace(plugins=(str(old),)))
    assert ("across its groups" in trial.outcome.facts["no_reference"], violations) == (True, [])


@pytest.mark.parametrize(
    "case",
    [EngineCase(model="multimodal", upto="run"), run_case(EngineCase(), "moe", HALF, EAGER, LORA)],
    ids=["a tower", "experts beside an adapter"],
)
def test_less_usual_parts_are_computed_and_agree(planted, case):
    trial, violations = planted.examine("config", case)
    assert (trial.outcome.verdict, violations) == ("accepted", [])
    assert trial.outcome.facts["gaps"]["reference"]["rows"]


def test_a_checkpoint_of_ours_that_does_not_load_is_never_a_refusal(pinned, tmp_path):
    (plugin := tmp_path / "misnamed.py").write_text(MISNAMED_WEIGHTS)
    case = DENSE.replace(plugins=(str(plugin),))
    assert [violation.kind for violation in pinned.judge("config", case)] == ["crash"]
    own = pinned.run(case.replace(model="users-own", model_config=case.target_json))
    assert (own.verdict, "does not load the checkpoint" in own.message) == ("unsupported", True)


def test_a_request_that_ends_before_its_abort_is_evidence(planted):
    case = run_case(EngineCase(), "pooling", serving(Request(prompt=4, aborted=3)))
    assert planted.verdict_on(case).verdict == "accepted"


def test_garbage_logits_are_not_laid_on_the_feature_that_shows_them(planted):
    """FlashAttention 3 misreads its metadata only once the request that is beyond the window has left."""
    served = Request(33, 5, sampling=Sampling(beams=2)), Request(new=2, sampling=Sampling(bad_word=2))
    [violation] = planted.judge("config", run_case(EngineCase(), "sliding", serving(*served)))
    assert violation.signature.startswith("FlashAttention 3 was given scheduler metadata")


@pytest.mark.parametrize(
    ("oracle", "comparison", "words"),
    [(with_an_image, "image", "on an image"), (after_an_exercise, "sleep", "changes after sleep")],
)
def test_an_image_and_an_exercise_are_held_to_the_tolerance(oracle, comparison, words):
    close, far = ({"gaps": {comparison: widest({0: {5: size}}, 0.1)}} for size in (0.05, 0.2))
    assert (oracle(close), words in oracle(far)) == (None, True)
