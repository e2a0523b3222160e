"""Drivers that call vLLM's rejection sampler, and raise if what it emits is wrong."""

from __future__ import annotations

from vllm_harness.inside.speculative.sampler import sample_sequences, verify_batch
from vllm_harness.strategies.speculative.sampler_cases import DistributionCase, VerifyCase, next_token_odds


def check_round(case: VerifyCase) -> None:
    for row, result in zip(case.rows, verify_batch(case)["rows"], strict=True):
        print(result)
        emitted, drafts = result["emitted"], result["drafts"]
        assert 1 <= len(emitted) <= len(row.drafts) + 1, (
            "a round emits its accepted drafts and one more token"
        )
        assert emitted[:-1] == drafts[: len(emitted) - 1], "all but the last token are drafts"
        assert all(result["possible"]), "a token that the target cannot give was emitted"
        if not row.temperature:
            right = [draft == best for draft, best in zip(drafts, result["best"], strict=False)]
            assert emitted == result["best"][: [*right, False].index(False) + 1], "greedy output differs"


def check_distribution(case: DistributionCase) -> None:
    result = sample_sequences(case)
    print(result)
    assert not result["strays"], "a token that the target cannot give was emitted"
    for previous, counts in enumerate(result["transitions"]):
        for token, (count, odds) in enumerate(
            zip(counts, next_token_odds(case.target, previous), strict=False)
        ):
            expected = sum(counts) * odds
            allowed = 4.5 * (expected * (1 - odds)) ** 0.5 + 1
            assert abs(count - expected) <= allowed, (
                f"{previous} to {token}: {count} times, not {expected:.0f}"
            )
