"""Triton kernels that are large, or whose programs wait for each other, compute the right values."""

from pathlib import Path

import pytest

from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.workers.pool import Pool

SPEC = WorkerSpec("kernel_handler:KernelHandler", env=(("PYTHONPATH", str(Path(__file__).parent)),))


@pytest.fixture(scope="module")
def run(pinned_target):
    pool = Pool(pinned_target, 1)
    yield lambda name, **options: pool.run(SPEC, EngineCase(name, {"any": 1}, options=options), 240)
    pool.close()


def test_programs_meet_at_a_barrier(run):
    assert run("barrier", target=4).facts["answer"] == [10, 20, 30, 0]


def test_a_barrier_that_never_opens_is_unsupported_and_named(run):
    outcome = run("barrier", target=5)
    assert (outcome.verdict, "_pass_on (programs that never stop" in outcome.message) == ("unsupported", True)


def test_a_large_kernel_is_optimised_in_small_parts(run):
    answer = run("sort", size=256).facts["answer"]
    assert answer["sorted"]
    assert answer["largest"] < 1000 < answer["all"]


def test_top_k_and_top_p_keep_the_right_tokens(run):
    facts = run("top_k_and_top_p").facts
    assert (facts["answer"]["kept"], facts["kernel_faults"]) == (facts["answer"]["wanted"], [])


def test_zeros_that_are_only_moved_about_cost_no_memory(run):
    answer = run("whole_model").facts["answer"]
    assert answer["grown"] < 200 << 20
    assert answer["values"] == [0, 7, 1, 0, 5]
    assert answer["shown"].startswith("tensor([1., 1.]")
