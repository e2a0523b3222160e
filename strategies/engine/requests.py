"""The requests that the `run` stage serves, as plain data."""

from __future__ import annotations

import dataclasses
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    prompt: int = 1  # tokens
    new: int = 1  # tokens that it asks for
    shared: int = 0  # leading tokens that it has in common with the others
    arrives: int = 0  # the engine's step before which it does
    aborted: int = 0  # steps after that; 0 for never
    adapter: int = 0  # which LoRA adapter, if the engine takes any
    alphabet: int = 0  # its text and its answer are held to this many tokens, so that some drafts are right

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) < (least := _least(field.name)):
                raise ValueError(f"a request's {field.name} is {value}; it must be at least {least}")

    def text(self, number: int, vocabulary: Sequence[int]) -> list[int]:
        """The prompt of the request that has this place among the others."""
        common, own = random.Random(0), random.Random(1 + number)
        tokens = vocabulary[: self.alphabet or None]
        return [(common if at < self.shared else own).choice(tokens) for at in range(self.prompt)]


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
    if len(requests) > 1:
        yield from ((request,) for request in requests)
        yield from (requests[:at] + requests[at + 1 :] for at in range(len(requests)))
    for step in (lambda value, least: least, lambda value, least: max(least, value // 2)):
        for at, request in enumerate(requests):
            for name, value in vars(request).items():
                if (less := step(value, _least(name))) < value:  # type: ignore[no-untyped-call]
                    yield (*requests[:at], dataclasses.replace(request, **{name: less}), *requests[at + 1 :])


def describe_requests(requests: Sequence[Request]) -> str:
    def describe(request: Request) -> str:
        rest = [f"{name} {value}" for name, value in list(vars(request).items())[2:] if value]
        return f"{request.prompt}+{request.new}" + (f" ({', '.join(rest)})" if rest else "")

    return f"requests of {' and '.join(map(describe, requests))} tokens"
