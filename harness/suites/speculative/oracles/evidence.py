"""Statistical tests whose false-alarm rate holds exactly, for any number of samples.

Each test is a likelihood ratio against the claim that sampling is right. While the claim holds, its mean is
at most 1, so by Markov's inequality it reaches 1 / FALSE_ALARM with a chance of at most FALSE_ALARM.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

FALSE_ALARM = 1e-7  # of one test; a run's rate is at most this times its number of tests
THRESHOLD = -math.log(FALSE_ALARM)

# How near to the claim the rival distributions are expected to be, in samples.
_PRIOR_WEIGHT = 40


def evidence_of_bias(counts: Sequence[float], odds: Sequence[float]) -> float:
    """The log ratio for a Dirichlet mixture of all other distributions. Those of separate draws add up."""
    if any(count and not chance for count, chance in zip(counts, odds, strict=True)):
        return math.inf
    evidence = math.lgamma(_PRIOR_WEIGHT) - math.lgamma(_PRIOR_WEIGHT + sum(counts))
    for count, chance in zip(counts, odds, strict=True):
        if count:
            prior = _PRIOR_WEIGHT * chance
            evidence += math.lgamma(prior + count) - math.lgamma(prior) - count * math.log(chance)
    return evidence


def proven_rival(log_ratios: Mapping[str, float]) -> str | None:
    """The best of several rival explanations, if it wins by enough to allow for there being several."""
    if not log_ratios:
        return None
    best = max(log_ratios, key=log_ratios.__getitem__)
    return best if log_ratios[best] - math.log(len(log_ratios)) >= THRESHOLD else None


def smallest_detectable_bias(groups: Sequence[tuple[int, Sequence[float]]]) -> float | None:
    """For groups of (draws, odds): the total variation at which the test fires about every other time.

    The bias is taken to move that much probability from the likeliest token of each group to the next.
    """
    for thousandths in range(1, 500):
        bias, evidence = thousandths / 1000, 0.0
        for draws, odds in groups:
            first, second, *others = sorted(odds, reverse=True)
            moved = min(bias, first)
            expected = [draws * chance for chance in (first - moved, second + moved, *others)]
            evidence += evidence_of_bias(expected, (first, second, *others))
        if evidence >= THRESHOLD:
            return bias
    return None
