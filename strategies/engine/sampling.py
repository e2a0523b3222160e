"""What a request asks of the sampler, as plain data.

A model with seeded weights says arbitrary tokens, so a case cannot name the ones that matter. It names them
by their place in the *plain answer*: what the same prompt gets from greedy decoding with no feature.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

_BOUNDS = {
    "temperature": (0, 2),
    "top_p": (0.001, 1),
    "min_p": (0, 1),
    "n": (1, 16),
    "repetition_penalty": (0.1, 10),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "logit_bias": (-100, 100),
}
# A grammar may leave no token that these allow.
_NOT_WITH_A_GRAMMAR = {"allowed_tokens", "bad_word", "min_tokens", "stop_token", "stop_string", "eos"}


@dataclass(frozen=True)
class Sampling:
    """A field with no comment is that of vLLM's SamplingParams."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 0 for none
    n: int = 1
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: float = 0.0  # lowers the tokens of the plain answer, or raises a few others
    allowed_tokens: int = 0  # how many
    bad_word: int = 0  # so many leading tokens of the plain answer are one bad word
    min_tokens: int = 0
    stop_token: int = 0  # this token of the plain answer, counting from 1
    stop_string: int = 0  # it begins inside this token of the plain answer, and ends in the next
    eos: Literal["", "forced", "ignored"] = ""  # a bias makes the model say EOS; "ignored" adds ignore_eos
    include_stop_str_in_output: bool = False
    decoys: bool = False  # its bad word, stop token and stop string each stand between two unlikely others
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    grammar: Literal["", "choice", "regex", "json"] = ""  # structured output
    streamed: bool = False  # the answer comes in deltas
    beams: int = 0  # the width of a beam search, which takes no other feature

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least, most = _BOUNDS.get(name, (0, 2**31))
            if isinstance(value, int | float) and not least <= value <= most:
                raise ValueError(f"a request's {name} is {value}; it must be from {least} to {most}")
        if conflict := _conflict(self.features()):
            raise ValueError(conflict)

    def features(self) -> dict[str, object]:
        """Return the fields that are set."""
        return {name: value for name, value in vars(self).items() if value != getattr(Sampling, name)}

    def without(self, *names: str) -> Sampling:
        return dataclasses.replace(self, **{name: getattr(Sampling, name) for name in names})

    def simpler(self) -> Iterator[Sampling]:
        features = self.features()
        for name in features:
            if not _conflict({other: value for other, value in features.items() if other != name}):
                yield self.without(name)


def _conflict(features: dict[str, object]) -> str:
    if "n" in features and "temperature" not in features:
        return "n above 1 needs a temperature"
    if "beams" in features and len(features) > 1:
        return "a beam search takes no other feature"
    if "grammar" in features and (others := sorted(_NOT_WITH_A_GRAMMAR & features.keys())):
        return f"a grammar does not go with {others[0]}"
    if features.get("eos") == "ignored" and "min_tokens" in features:
        return "min_tokens has no agreed meaning for an EOS that is ignored"
    return ""
