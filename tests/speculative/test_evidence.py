import math
import random

import pytest

from vllm_harness.suites.speculative.oracles.evidence import (
    THRESHOLD,
    evidence_of_bias,
    proven_rival,
    smallest_detectable_bias,
)


@pytest.mark.parametrize("draws", [1, 10, 300])
def test_the_ratio_has_a_mean_of_one_with_no_bias(draws):
    """That is all that the false-alarm rate rests on."""
    mean = sum(
        math.comb(draws, ones)
        * 0.2**ones
        * 0.8 ** (draws - ones)
        * math.exp(evidence_of_bias((ones, draws - ones), (0.2, 0.8)))
        for ones in range(draws + 1)
    )
    assert mean == pytest.approx(1)


def test_an_impossible_token_is_proof():
    assert evidence_of_bias((1, 99), (0.0, 1.0)) == math.inf


def test_the_stated_bias_shows_about_half_the_time():
    bias, chance = smallest_detectable_bias([(2000, (0.7, 0.3))]), random.Random(0)
    firsts = [sum(chance.random() < 0.7 - bias for _ in range(2000)) for _ in range(200)]
    shown = sum(evidence_of_bias((first, 2000 - first), (0.7, 0.3)) >= THRESHOLD for first in firsts)
    assert 70 < shown < 130


def test_a_few_draws_can_show_no_bias():
    assert smallest_detectable_bias([(10, (0.5, 0.5))]) is None


def test_each_rival_raises_the_bar():
    assert proven_rival({"hot": THRESHOLD + 0.1}) == "hot"
    assert proven_rival({"hot": THRESHOLD + 0.1, "cold": -5}) is None
