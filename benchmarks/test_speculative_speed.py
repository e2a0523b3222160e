"""The speculative suite's speed goals."""

from vllm_harness.commands.check import run_check
from vllm_harness.files.known import built_in_list, read_known
from vllm_harness.runner.session import Session
from vllm_harness.strategies.speculative.case import RunCase

SECONDS_A_CASE = 2
SECONDS_FOR_CHECK = 120


def test_an_end_to_end_case(benchmark, pinned):
    """One round of the search over all methods, with engine starts, on one warm worker."""
    cases = [case for case in pinned.suite("speculative").fuzz_cases(0, 1) if isinstance(case, RunCase)]
    waiting = iter(cases)
    benchmark.pedantic(lambda: pinned.judge("speculative", next(waiting)), rounds=len(cases))
    assert benchmark.stats["mean"] <= SECONDS_A_CASE


def test_the_speculative_part_of_check(benchmark, pinned_target):
    """From cold workers, with known findings replayed."""

    def check():
        with Session(pinned_target, jobs=2) as session:
            return run_check(session, ["speculative"], known=read_known(built_in_list()))

    report = benchmark.pedantic(check, rounds=1)
    assert report.exit_status == 0
    assert benchmark.stats["mean"] <= SECONDS_FOR_CHECK
