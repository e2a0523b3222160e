"""The steps of a trace. Each is valid at any moment, so that any can be dropped."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from vllm_harness.strategies.plain import DataError, Table, suggestion, to_plain

FIRST_TOKEN = 100
IMAGE_TOKEN = 3
LARGEST_IMAGE = 16  # tokens, which is what the multimodal profile makes of one
_POSITIONAL = ("type", "request", "prompt")


def smaller(number: int, least: int = 0) -> list[int]:
    """The boldest first."""
    return sorted({less for less in (least, number // 2, number - 4, number - 1) if least <= less < number})


@dataclass(frozen=True)
class Run:
    """A stretch of a prompt: tokens that count up from `first`, or the placeholders of one image."""

    length: int
    first: int = FIRST_TOKEN
    image: int = 0  # which picture; 0 for text

    def __post_init__(self) -> None:
        if self.length < 1 or min(self.first, self.image) < 0:
            raise ValueError("a run needs a length of at least 1, and no negative number")
        if self.image and self.length > LARGEST_IMAGE:
            raise ValueError(f"an image has {self.length} tokens; at most {LARGEST_IMAGE} are allowed")

    def tokens(self) -> list[int]:
        return [IMAGE_TOKEN] * self.length if self.image else [*range(self.first, self.first + self.length)]

    def describe(self) -> str:
        if self.image:
            return f"image {self.image} of {self.length} tokens"
        return f"{self.first}..{self.first + self.length - 1}" if self.length > 1 else str(self.first)


@dataclass(frozen=True)
class Action:
    TYPE: ClassVar[str]
    SIZES: ClassVar[tuple[str, ...]] = ()  # the fields that are no features

    @classmethod
    def subtype(cls, name: object) -> type[Action]:
        kinds = {kind.TYPE: kind for kind in (Add, Step, Abort, Reset, Transfer)}
        if not isinstance(name, str) or name not in kinds:
            raise DataError(f"unknown step {name!r}; {suggestion(str(name), kinds)}")
        return kinds[name]

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int) and value < 0:
                raise ValueError(f"{name} is {value}; it cannot be negative")

    def departures(self) -> Table:
        """The fields that are not at their default."""
        return {name: value for name, value in to_plain(self).items() if name not in _POSITIONAL}

    @functools.cached_property
    def features(self) -> frozenset[str]:
        return frozenset(self._kinds()).union(self.departures().keys() - self.SIZES)

    def describe(self) -> str:
        settings = [name if value is True else f"{name}={value}" for name, value in self.departures().items()]
        return f"{self.TYPE}({', '.join([*self._positional(), *settings])})"

    def simpler(self) -> Iterator[Self]:
        for field in dataclasses.fields(self):
            value, default = getattr(self, field.name), field.default
            if default is not dataclasses.MISSING and value != default:
                is_number = type(value) is int and isinstance(default, int)
                for less in smaller(value, default) if is_number else [default]:
                    yield dataclasses.replace(self, **{field.name: less})

    def _kinds(self) -> list[str]:
        return [] if self.TYPE == "step" else [self.TYPE]

    def _positional(self) -> list[str]:
        return []


@dataclass(frozen=True)
class Add(Action):
    """A request arrives. The model counts on from its last token, so a longer prompt can be its next turn."""

    TYPE: ClassVar[str] = "add"
    SIZES: ClassVar[tuple[str, ...]] = ("max_tokens",)

    request: int
    prompt: tuple[Run, ...]
    max_tokens: int = 1
    stop_after: int = 0  # the output token with this number is a stop token; 0 for none
    eos_after: int = 0  # likewise, the model's end of sequence
    priority: int = 0
    salt: int = 0
    adapter: int = 0
    uncached: bool = False  # it may not read the prefix cache
    turns: int = 0  # streaming input: so many more times, the prompt follows the last answer
    waits: bool = False  # each of those is sent only once the answer is there
    # The rest is what the connector does with it.
    remote: int = 0  # leading tokens that it can load
    load: Literal["async", "sync", "slow-lookup"] = "async"
    fails_at: int = 0  # an asynchronous load fails from this block on, counting from 1; 0 for never
    sends: bool = False  # it keeps the finished request's blocks, to send them

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.prompt or self.max_tokens < 1:
            raise ValueError("a request needs a prompt, and max_tokens of at least 1")

    @functools.cached_property
    def length(self) -> int:
        return sum(run.length for run in self.prompt)

    def simpler(self) -> Iterator[Self]:
        yield from super().simpler()
        for at, run in enumerate(self.prompt):
            others: list[tuple[Run, ...]] = [()] if len(self.prompt) > 1 else []
            others += [(Run(run.length),)] if run != Run(run.length) else []
            others += [(dataclasses.replace(run, length=less),) for less in smaller(run.length, 1)]
            for other in others:
                yield dataclasses.replace(self, prompt=self.prompt[:at] + other + self.prompt[at + 1 :])

    def _kinds(self) -> list[str]:
        return ["image" for run in self.prompt if run.image]

    def _positional(self) -> list[str]:
        return [f"{self.request}: {' + '.join(run.describe() for run in self.prompt)}"]


@dataclass(frozen=True)
class Step(Action):
    """The engine steps, and the worker returns tokens. The drafter stays as the last of these leaves it."""

    TYPE: ClassVar[str] = "step"
    SIZES: ClassVar[tuple[str, ...]] = ("times", "right", "withheld")

    times: int = 1
    right: int = 0  # how many of each request's next drafts will be accepted
    withheld: int = 0  # how many fewer than the most it proposes, where its method may


@dataclass(frozen=True)
class Abort(Action):
    TYPE: ClassVar[str] = "abort"

    request: int
    mid_step: bool = False  # it arrives while the next step runs

    def _positional(self) -> list[str]:
        return [str(self.request)]


@dataclass(frozen=True)
class Reset(Action):
    """The prefix cache is reset. If vLLM says that it was, all that the cache held counts as stale."""

    TYPE: ClassVar[str] = "reset"

    preempt: bool = False
    encoder: bool = False  # if it was, the encoder's cache is too, as after an update of the weights


@dataclass(frozen=True)
class Transfer(Action):
    """One of the connector's loads or sends ends. Until then, or the end of the trace, it lags."""

    TYPE: ClassVar[str] = "transfer"
    SIZES: ClassVar[tuple[str, ...]] = ("skip",)

    skip: int = 0  # 0 for the oldest; it wraps around
