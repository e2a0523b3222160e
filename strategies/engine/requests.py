"""The requests that the `run` stage serves, as plain data."""

from __future__ import annotations

import dataclasses
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_harness.strategies.engine.sampling import Sampling

_PLAIN, _FEW = Sampling(), 5
# Just after the ordinary tokens. Their seeded embeddings have a mean square of about a norm's epsilon.
FAINT_TOKENS = range(900, 904)


@dataclass(frozen=True)
class Request:
    prompt: int = 1  # tokens
    new: int = 1  # tokens that it asks for
    shared: int = 0  # leading tokens that it has in common with the others
    arrives: int = 0  # the engine's step before which it does
    aborted: int = 0  # steps after that; 0 for never
    adapter: int = 0  # which LoRA adapter, if the engine takes any
    alphabet: int = 0  # its text and its answer are held to this many tokens, so that some drafts are right
    faint: int = 0  # so many leading tokens have embeddings so small that a norm's epsilon matters
    sampling: Sampling = _PLAIN

    def __post_init__(self) -> None:
        for name, value in self.sizes().items():
            if value < (least := _least(name)):
                raise ValueError(f"a request's {name} is {value}; it must be at least {least}")

    def sizes(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if name != "sampling"}

    def text(self, number: int, vocabulary: Sequence[int]) -> list[int]:
        """The prompt of the request that has this place among the others."""
        common, own = random.Random(0), random.Random(1 + number)
        tokens = vocabulary[: self.alphabet or None]
        text = [(common if at < self.shared else own).choice(tokens) for at in range(self.prompt)]
        faint = [token for token in FAINT_TOKENS if token - len(FAINT_TOKENS) in vocabulary]
        return [own.choice(faint) if faint and at < self.faint else token for at, token in enumerate(text)]

    def describe(self) -> str:
        sizes = {name: value for name, value in list(self.sizes().items())[2:] if value}
        rest = [f"{name} {value}" for name, value in (sizes | self.sampling.features()).items()]
        return f"{self.prompt}+{self.new}" + (f" ({', '.join(rest)})" if rest else "")


def ordinary_tokens(config_text: str, vocab_size: int) -> list[int]:
    """What prompts are made of: none that a model's config gives a meaning to."""
    special = re.findall(r'token_(?:id|index)": (\d+)', config_text)
    return [token for token in range(10, min(900, vocab_size)) if str(token) not in special]


def _least(name: str) -> int:
    return int(getattr(Request, name))


# Two blocks of 16 and a little more, a prefix hit on them, a batch of mixed lengths, and drafts.
USUAL_REQUESTS = (
    Request(prompt=41, new=4, shared=35),
    Request(prompt=9, new=7, alphabet=2, adapter=1),
    Request(prompt=1, new=3, arrives=1),
    Request(prompt=37, new=3, shared=35, arrives=2),
)


def simpler_requests(requests: Sequence[Request]) -> Iterator[tuple[Request, ...]]:
    """Never none, which would stand for the usual ones."""
    requests = tuple(requests) or USUAL_REQUESTS

    def changed(at: int, **fields: Any) -> tuple[Request, ...]:
        return (*requests[:at], dataclasses.replace(requests[at], **fields), *requests[at + 1 :])

    if len(requests) > _FEW:
        yield from (requests[: len(requests) // 2], requests[len(requests) // 2 :])
    if len(requests) > 1:
        yield from ((request,) for request in requests)
        yield from (requests[:at] + requests[at + 1 :] for at in range(len(requests)))
    for at, request in enumerate(requests):
        yield from (changed(at, sampling=sampling) for sampling in request.sampling.simpler())
    for is_bold in (True, False):
        for at, request in enumerate(requests):
            for name, value in request.sizes().items():
                if (less := max(_least(name), 0 if is_bold else value // 2)) < value:
                    yield changed(at, **{name: less})


def have_features(requests: Sequence[Request]) -> bool:
    return any(request.sampling.features() for request in requests)


def describe_requests(requests: Sequence[Request]) -> str:
    if len(requests) > 2 * _FEW:
        return f"{len(requests)} requests"
    return f"requests of {' and '.join(request.describe() for request in requests)} tokens"
