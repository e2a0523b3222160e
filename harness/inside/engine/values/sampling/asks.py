"""Turns what a request asks for, which names tokens by their place, into this model's tokens and texts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vllm_harness.strategies.engine.grammars import GRAMMARS
from vllm_harness.strategies.engine.requests import Request
from vllm_harness.strategies.engine.sampling import Sampling

_RAISED_TOKENS, _FORCING_BIAS = 3, 100.0
_LEAST_ALLOWED = 3  # so that one is left beside a stop token and a bad word
_UNSAID = ("\U0010fffc", "\U0010fffd")  # for private use, and four bytes each

T = TypeVar("T")


def _among(own: list[T], decoys: Sequence[T], sampling: Sampling) -> list[T]:
    return [*decoys[:1], *own, *decoys[1:]] if own and sampling.decoys else own


@dataclass(frozen=True)
class Ask:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling  # without the features that this model's tokenizer cannot express
    eos: frozenset[int] = frozenset()
    bias: dict[int, float] = field(default_factory=dict)
    allowed: list[int] = field(default_factory=list)
    bad_word: list[int] = field(default_factory=list)
    stop_tokens: list[int] = field(default_factory=list)
    stop_string: str = ""
    end_of_reasoning: int | None = None  # the token after which the grammar applies

    @property
    def stop_strings(self) -> list[str]:
        return _among([self.stop_string] if self.stop_string else [], _UNSAID, self.sampling)

    @property
    def stops(self) -> set[int]:
        """Return the tokens that end the answer."""
        return {*self.stop_tokens, *(() if self.sampling.eos == "ignored" else self.eos)}


class Resolver:
    def __init__(self, config: Any, tokenizer: Any, vocabulary: Sequence[int]) -> None:
        self._config, self._tokenizer, self._vocabulary = config, tokenizer, vocabulary
        stated = config.model_config.try_get_generation_config().get("eos_token_id")
        eos = [tokenizer and tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
        self._eos = [token for token in eos if token is not None]

    def decode(self, tokens: Sequence[int]) -> str | None:
        """Return None where the text is more than its tokens' texts in a row, as with half a character."""
        if self._tokenizer is None:
            return None
        whole, *parts = (
            self._tokenizer.decode(list(own), skip_special_tokens=True)
            for own in (tokens, *([token] for token in tokens))
        )
        return str(whole) if whole == "".join(parts) and whole.isascii() else None

    def ask(self, request: Request, prompt: list[int], plain: list[int], max_tokens: int) -> Ask:
        """`plain` is the plain answer."""
        sampling, plain = request.sampling, plain or prompt
        bias = dict.fromkeys(
            plain if sampling.logit_bias < 0 else self._vocabulary[:_RAISED_TOKENS], sampling.logit_bias
        )
        count = sampling.allowed_tokens or request.alphabet
        count = count and max(count, _LEAST_ALLOWED * bool(sampling.bad_word or sampling.min_tokens))
        forced = self._eos[:1] if sampling.eos else []
        word = plain[: sampling.bad_word]
        ask = Ask(
            prompt,
            max_tokens,
            dataclasses.replace(sampling, min_tokens=min(sampling.min_tokens, max_tokens)),
            frozenset(self._eos),
            (bias if sampling.logit_bias else {}) | dict.fromkeys(forced, _FORCING_BIAS),
            [*self._vocabulary[:count], *forced] if count and not sampling.grammar else [],
            word if (text := self.decode(word)) and self._encode(text.lstrip()) == word else [],
            _among(plain[: sampling.stop_token][-1:], self._vocabulary[-2:], sampling),
            self._across(plain[sampling.stop_string - 1 :][:2]) if sampling.stop_string else "",
        )
        possible = {"bad_word": ask.bad_word, "stop_string": ask.stop_string, "eos": forced}
        lacking = [name for name, is_possible in possible.items() if not is_possible]
        if sampling.grammar:
            ask, lacking = (
                (with_it, lacking)
                if (with_it := self._for_grammar(ask, is_drafted=bool(request.alphabet)))
                else (ask, [*lacking, "grammar"])
            )
        return dataclasses.replace(ask, sampling=ask.sampling.without(*lacking))

    def bad_words(self, ask: Ask) -> list[str]:
        """Return the texts for `bad_words`. A decoy has three tokens, so that no answer runs into it."""
        words = [self.decode(ask.bad_word) or ""] if ask.bad_word else []
        decoys = (self.decode(self._vocabulary[at : at + 3]) for at in (-7, -4))
        return _among(words, [text for text in decoys if text and text.strip()], ask.sampling)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _across(self, tokens: list[int]) -> str:
        texts = [self.decode([token]) or "" for token in tokens]
        return "".join([*(text[-1:] for text in texts[:1]), *(text[:1] for text in texts[1:])])

    def _for_grammar(self, ask: Ask, *, is_drafted: bool) -> Ask | None:
        """With a reasoning parser, the prompt opens the reasoning, and a bias soon makes the model end it.

        If it `is_drafted`, the model is held to the answer's letters instead, since vLLM may refuse a bias.
        An earlier turn then lets a draft copy the end of the reasoning with the start of the answer.
        """
        texts, settings = GRAMMARS[ask.sampling.grammar].texts, self._config.structured_outputs_config
        if not self._tokenizer or any(self.decode(self._encode(text)) != text for text in texts):
            return None
        if not settings.reasoning_parser or settings.enable_in_reasoning:
            return ask
        from vllm.reasoning import ReasoningParserManager

        parser = ReasoningParserManager.get_reasoning_parser(settings.reasoning_parser)(
            tokenizer=self._tokenizer
        )
        start, end = map(self._tokenizer.get_vocab().get, ("<think>", "</think>"))
        if start is None or end is None:
            return None
        letters = sorted({token for letter in "".join(texts) for token in self._encode(letter)})
        opening = self._encode(texts[0][0])
        earlier = [token for letter in letters for token in (letter, end, *opening)] * is_drafted
        prompt = [*(earlier + ask.prompt)[: len(ask.prompt) - 1], start]
        if parser.is_reasoning_end(prompt) or not parser.is_reasoning_end([*prompt, end]):
            return None
        ask = dataclasses.replace(ask, prompt=prompt, end_of_reasoning=end)
        if is_drafted and all(self.decode(self._encode(letter)) == letter for letter in "".join(texts)):
            return dataclasses.replace(ask, allowed=[*letters, end, *self._eos])
        return dataclasses.replace(
            ask, bias=ask.bias | {end: math.log(self._config.model_config.get_vocab_size())}
        )
