"""What a user's `@given` test ends on, with Hypothesis's shrinker alone."""

import random

import hypothesis
import pytest

from vllm_harness import strategies
from vllm_harness.strategies import (
    DistributionCase,
    EngineCase,
    KernelCase,
    RunCase,
    VerifyCase,
    distribution_cases,
    engine_cases,
    kernel_cases,
    run_cases,
    verify_cases,
)
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.factors import CACHE_DTYPE
from vllm_harness.strategies.engine.option_space import Option, OptionSpace
from vllm_harness.strategies.kernel import case as kernel
from vllm_harness.strategies.kernel.specs import KERNELS
from vllm_harness.strategies.speculative.case import DRAFT_LENGTH, Request
from vllm_harness.strategies.speculative.method_setups import MethodSetup
from vllm_harness.strategies.speculative.sampler_cases import DraftRow

SPACE = OptionSpace(options=(Option("max-loras", values=(2, 4)), Option("depth", values=(2, 4))))
EVEN = {"target": (1, 1, 1), "draft": (1, 1, 1)}


def run(method, *requests, **options):
    return MethodSetup(method, method).run_case(RunCase(requests, {DRAFT_LENGTH: 1} | options))


PLANTED = {
    "engine: any": (engine_cases(), lambda case: True, EngineCase()),
    "engine: a cache dtype on one GPU": (
        engine_cases(),
        lambda case: case.gpu == "T4" and case.options.get(CACHE_DTYPE) == "fp8",
        EngineCase(gpu="T4", options={CACHE_DTYPE: "fp8"}),
    ),
    "engine: an option without its context": (
        engine_cases(space=SPACE),
        lambda case: "max-loras" in case.options,
        EngineCase(options={"max-loras": 2}),
    ),
    "kernel: any": (kernel_cases("unified"), lambda case: True, KernelCase("unified")),
    "kernel: a soft cap past a tile": (
        kernel_cases("unified"),
        lambda case: case.softcap and any(request.length > 33 for request in case.requests),
        KernelCase("unified", (kernel.Request(1, 33),), softcap=2.0),
    ),
    "run: any": (run_cases(), lambda case: True, run("ngram", Request())),
    "run: two prompts that share a block": (
        run_cases(methods=["eagle"]),
        lambda case: sum(min(request.shared, request.prompt) >= 16 for request in case.requests) > 1,
        run("eagle", *[Request(prompt=16, shared=16)] * 2, **{"enable-prefix-caching": True}),
    ),
    "verify: any": (verify_cases(), lambda case: True, VerifyCase(rows=(DraftRow(),))),
    "verify: a sampled placeholder": (
        verify_cases(),
        lambda case: case.mode == "block" and any(row.placeholders and row.temperature for row in case.rows),
        VerifyCase("block", rows=(DraftRow(placeholders=1, temperature=1.0),)),
    ),
    "distribution: any": (distribution_cases(), lambda case: True, DistributionCase(**EVEN, samples=2400)),
    "distribution: several drafts in a large vocabulary": (
        distribution_cases(),
        lambda case: case.steps > 1 and case.vocab > 1000,
        DistributionCase(vocab=1025, **EVEN, steps=2, samples=2400),
    ),
}


@pytest.mark.parametrize(("strategy", "fails", "smallest"), PLANTED.values(), ids=PLANTED)
def test_a_planted_failure_shrinks_to_what_it_needs(strategy, fails, smallest):
    settings = hypothesis.settings(max_examples=5000, derandomize=False, phases=["generate", "shrink"])
    assert hypothesis.find(strategy, fails, settings=settings, random=random.Random(0)) == smallest


@pytest.mark.parametrize(
    "strategy",
    [engine_cases(), run_cases(), verify_cases(), distribution_cases(), *map(kernel_cases, KERNELS)],
    ids=["engine", "run", "verify", "distribution", *KERNELS],
)
def test_every_draw_is_a_valid_case(strategy):
    """A case's constructor refuses what is not valid, so reading it back checks it."""

    @hypothesis.settings(max_examples=15)
    @hypothesis.given(strategy)
    def survives(case):
        assert Case.from_json(case.to_json()) == case

    survives()


@hypothesis.settings(max_examples=40)
@hypothesis.given(run_cases(methods=["mine"], like="eagle3", plugins=["my_method"], max_requests=2))
def test_a_run_keeps_to_its_bounds(case):
    assert (case.method, case.plugins) == ("mine", ("my_method",))
    assert case.draft == run("eagle3", Request()).draft
    assert len(case.requests) <= 2
    assert all(request.prompt < case.options.get("max-model-len", 96) for request in case.requests)


@pytest.mark.parametrize(
    ("name", "bounds", "words"),
    [
        ("run_cases", {"methods": ["eagel"]}, "did you mean 'eagle'"),
        ("run_cases", {"methods": "eagle"}, "a list of methods"),
        ("run_cases", {"max_requests": 0}, "at least 1"),
        ("verify_cases", {"modes": []}, "modes must be a list"),
        ("distribution_cases", {"tokens": 2}, "at least 6"),
    ],
)
def test_an_impossible_bound_raises_at_once(name, bounds, words):
    with pytest.raises(ValueError, match=words):
        getattr(strategies, name)(**bounds)
