"""What vLLM answered to one ask, beside what transformers makes of the same text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from vllm_harness.inside.engine.values.sampling.asks import Ask

Listed = dict[int, tuple[float, int]]  # for each token, its log-probability and its rank


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    logprobs: list[Listed] = field(default_factory=list)
    cumulative_logprob: float | None = None
    prompt_logprobs: list[Listed] = field(default_factory=list)  # from the second token on


@dataclass(frozen=True)
class Reply:
    ask: Ask
    completion: Completion
    logits: Tensor  # row n is for the token after the nth of the prompt and the completion together
    error: float  # how far rounding may move one logit
    decode: Callable[[Sequence[int]], str | None]
    tied: frozenset[int] = frozenset()  # rows at which rounding may choose other experts

    def row_of(self, at: int) -> int:
        """Return the row from which the completion's token at that index was chosen."""
        return len(self.ask.prompt) - 1 + at

    def grammar_start(self) -> int:
        """Return the index of the first token that a grammar holds, or else the number of tokens."""
        tokens, end = self.completion.tokens, self.ask.end_of_reasoning
        if not self.ask.sampling.grammar or (end is not None and end not in tokens):
            return len(tokens)
        return 0 if end is None else tokens.index(end) + 1
