"""`fuzz config --values`."""

from vllm_harness.runner.rounds import Rounds
from vllm_harness.strategies import EngineCase
from vllm_harness.strategies.engine.runs import run_corpus, run_grid
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.suites.config.plan import ConfigSuite


def test_a_search_for_wrong_output_compares_every_case_and_does_not_claim_all_of_check():
    suite = ConfigSuite(SuiteOptions(values=True), run=None)
    rounds = Rounds(suite)
    fixed = [case for number in range(2 * suite.SLICES + 1) for case in rounds.fixed(number) or ()]
    drawn = rounds.drawn(1, seed=0)
    assert {case.key() for case in fixed} == {
        case.key() for cases in (run_grid, run_corpus) for case in cases(EngineCase())
    }
    assert {case.upto for case in drawn} == {"run"}
    assert not suite.searches_all_of_check()
