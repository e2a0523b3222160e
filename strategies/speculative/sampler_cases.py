"""Cases for the rejection sampler's kernels: one batch judged exactly, or many draws judged as a whole."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from vllm_harness.strategies.case import Case

# A draft token, by what the target thinks of it. "tied" is a later token with the best logit.
DraftKind = Literal["best", "tied", "other", "impossible"]
# "masked" leaves three tokens above -inf, and "certain" leaves one.
Regime = Literal["plain", "ties", "masked", "certain"]

SMALLEST_VOCABULARY = 4
LOSSY_MODES = ("synthetic", "fly")  # by design; they serve as controls


@dataclass(frozen=True)
class DraftRow:
    """One request of a batch. Placeholders (-1) come last, as they do in vLLM."""

    drafts: tuple[DraftKind, ...] = ()
    placeholders: int = 0
    temperature: float = 0.0

    def __post_init__(self) -> None:
        if self.placeholders < 0 or self.temperature < 0:
            raise ValueError("placeholders and temperature cannot be negative")

    @property
    def width(self) -> int:
        return len(self.drafts) + self.placeholders

    def simpler(self) -> Iterator[DraftRow]:
        for index in range(len(self.drafts)):
            yield dataclasses.replace(self, drafts=self.drafts[:index] + self.drafts[index + 1 :])
        if self.placeholders:
            yield dataclasses.replace(self, placeholders=self.placeholders - 1)
        if self.temperature:
            yield dataclasses.replace(self, temperature=0.0)


@dataclass(frozen=True)
class SamplerCase(Case):
    SUITE: ClassVar[str] = "speculative"

    mode: str = "standard"  # vLLM's `rejection_sample_method`
    probabilistic: bool = False  # the sampler is given the draft's logits
    vocab: int = SMALLEST_VOCABULARY
    seed: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.vocab <= 1 << 18:
            raise ValueError(f"vocab must be between 1 and {1 << 18}")

    def _resets(self, **plain: Any) -> Iterator[Self]:
        plain |= {"vocab": min(self.vocab, SMALLEST_VOCABULARY), "mode": "standard", "probabilistic": False}
        plain["seed"] = 0
        for name, value in plain.items():
            if getattr(self, name) != value:
                yield dataclasses.replace(self, **{name: value})

    def _features(self, **flags: bool) -> frozenset[str]:
        flags |= {
            f"{self.mode} verification": self.mode != "standard",
            "probabilistic drafts": self.probabilistic,
            "large vocabulary": self.vocab > SMALLEST_VOCABULARY,
        }
        return frozenset(name for name, present in flags.items() if present)

    def _setting(self) -> str:
        drafts = "probabilistic" if self.probabilistic else "greedy"
        return f"{self.mode} verification, {drafts} drafts, vocabulary {self.vocab}"


@dataclass(frozen=True)
class VerifyCase(SamplerCase):
    """One call of the sampler, on drafts that the case chooses."""

    TYPE: ClassVar[str] = "verify"

    rows: tuple[DraftRow, ...] = (DraftRow(("best",)),)
    regime: Regime = "plain"
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.rows:
            raise ValueError("a batch needs at least one row")

    @property
    def steps(self) -> int:
        return max(1, *(row.width for row in self.rows))

    def simpler(self) -> Iterator[Self]:
        if len(self.rows) > 1:
            yield from (dataclasses.replace(self, rows=(row,)) for row in self.rows)
        yield from self._resets(regime="plain", dtype="float32")
        for index, row in enumerate(self.rows):
            before, after = self.rows[:index], self.rows[index + 1 :]
            if before or after:
                yield dataclasses.replace(self, rows=before + after)
            yield from (dataclasses.replace(self, rows=(*before, item, *after)) for item in row.simpler())

    def features(self) -> frozenset[str]:
        return self._features(
            placeholders=any(row.placeholders for row in self.rows),
            sampling=any(row.temperature for row in self.rows),
            ties=self.regime == "ties",
            half_precision=self.dtype != "float32",
        )

    def describe(self) -> str:
        rows = "; ".join(
            f"drafts {', '.join([*row.drafts, *['-1'] * row.placeholders]) or 'none'}"
            f" at temperature {row.temperature:g}"
            for row in self.rows
        )
        return f"{self._setting()}, {self.regime} {self.dtype} logits; {rows}"


@dataclass(frozen=True)
class DistributionCase(SamplerCase):
    """`samples` sequences of `length` tokens, drafted and verified in as many rounds as each needs.

    `target` and `draft` weigh a few live tokens; the rest of the vocabulary is at -inf. After live token
    number n, both are rotated by n, so that a token's distribution depends on the token before it.
    """

    TYPE: ClassVar[str] = "distribution"

    target: tuple[int, ...] = (1, 6, 3)
    draft: tuple[int, ...] = (6, 3, 1)
    steps: int = 1  # real drafts a round
    placeholders: int = 0
    temperature: float = 1.0
    length: int = 1
    samples: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 2 <= len(self.target) == len(self.draft) <= min(self.vocab, SMALLEST_VOCABULARY):
            raise ValueError("target and draft need equally many weights: 2 to 4, and at most `vocab`")
        if any(min(weights) < 0 or not any(weights) for weights in (self.target, self.draft)):
            raise ValueError("weights cannot be negative, or all zero")
        if min(self.steps, self.length, self.samples) < 1 or self.placeholders < 0 or self.temperature <= 0:
            raise ValueError("steps, length, samples and temperature must be positive, and placeholders >= 0")

    def simpler(self) -> Iterator[Self]:
        if self.length > 1:  # as many tokens as before, or the bias would only be harder to see
            yield dataclasses.replace(self, length=1, samples=self.samples * self.length)
        yield from self._resets(placeholders=0, steps=1, temperature=1.0)

    def features(self) -> frozenset[str]:
        return self._features(
            placeholders=self.placeholders > 0,
            several_drafts=self.steps > 1,
            several_tokens=self.length > 1,
            temperature=self.temperature != 1,
        )

    def describe(self) -> str:
        placeholders = f" and {self.placeholders} placeholders" if self.placeholders else ""
        return (
            f"{self._setting()}, target {self.target}, draft {self.draft}, {self.steps} drafts{placeholders}"
            f" a round, temperature {self.temperature:g}, {self.samples} sequences of {self.length}"
        )


def next_token_odds(weights: tuple[int, ...], previous: int) -> list[float]:
    """The distribution of a DistributionCase's live tokens after number `previous`; the first follows 0."""
    return [weights[(index - previous) % len(weights)] / sum(weights) for index in range(len(weights))]
