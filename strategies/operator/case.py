"""One call of an operator, as plain data. The worker builds the tensors from it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from vllm_harness.strategies.case import Case
from vllm_harness.strategies.operator.specs import OPERATORS, OperatorSpec
from vllm_harness.strategies.plain import suggestion, to_plain

_MOST = 1 << 15  # of any size or count


@dataclass(frozen=True)
class Rows:
    """One request's part of the batch."""

    tokens: int = 1
    context: int = 0  # in a prefill, the tokens before them; with any, it resumes from a state
    adapter: int = 1  # 0 for none
    accepted: int = 1  # of the last step's tokens, which says where its state is

    def __post_init__(self) -> None:
        if min(self.tokens, self.accepted) < 1 or min(self.context, self.adapter) < 0 or self.tokens > _MOST:
            raise ValueError(f"tokens must be from 1 to {_MOST}, accepted at least 1, and nothing negative")


@dataclass(frozen=True)
class OperatorCase(Case):
    TYPE: ClassVar[str] = "operator"
    SUITE: ClassVar[str] = "kernels"

    kernel: str
    requests: tuple[Rows, ...] = (Rows(),)
    sizes: dict[str, int] = field(default_factory=dict, hash=False)
    switches: tuple[str, ...] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        if self.kernel not in OPERATORS:
            raise ValueError(f"unknown operator {self.kernel!r}; {suggestion(self.kernel, OPERATORS)}")
        for given, known in ((self.sizes, self.spec.sizes), (self.switches, self.spec.switches)):
            for name in sorted(set(given) - set(known)):
                raise ValueError(f"{self.kernel} does not take {name!r}; {suggestion(name, known)}")
        for name, size in self.sizes.items():
            if not (least := int(name != "drafts")) <= size <= _MOST:
                raise ValueError(f"{name} is {size}; it must be from {least} to {_MOST}")
        if self.size("top_k") > self.size("experts") or 0 < self.size("experts") < 4:
            raise ValueError("there must be at least 4 experts, and at least top_k")
        if not self.requests or self.seed < 0:
            raise ValueError("a case needs a request, and a seed that is not negative")
        for rows in self.requests:
            if rows != (fitted := self.fitted(rows)):
                raise ValueError(
                    f"{self.kernel} with these sizes cannot take {_told(rows)}, but {_told(fitted)}"
                )

    @property
    def spec(self) -> OperatorSpec:
        return OPERATORS[self.kernel]

    def size(self, name: str) -> int:
        """0 for one that this operator does not have."""
        return self.sizes.get(name, self.spec.sizes.get(name, (0,))[0])

    def fitted(self, rows: Rows) -> Rows:
        """The nearest that this operator takes at these sizes."""
        work, most = self.spec.work, self.size("drafts") + 1
        return Rows(
            min(rows.tokens, most) if work == "update" else rows.tokens,
            rows.context if work == "prefill" else 0,
            min(rows.adapter, self.size("adapters")) if work == "lora" else 1,
            min(rows.accepted, most),
        )

    def but(self, **changes: Any) -> Self:
        """With some fields changed, and its requests fitted to them."""
        wanted, changes["requests"] = changes.get("requests", self.requests), (Rows(),)
        bare = dataclasses.replace(self, **changes)
        sizes = {name: size for name, size in bare.sizes.items() if size != bare.spec.sizes[name][0]}
        requests = tuple(map(bare.fitted, wanted))
        return dataclasses.replace(bare, sizes=sizes, requests=requests)

    def features(self) -> frozenset[str]:
        resumes = ["context"] if any(rows.context for rows in self.requests) else []
        return frozenset((*self.switches, *self.sizes, *resumes))

    def simpler(self) -> Iterator[Self]:
        for changes in self._simplifications():
            try:
                if (case := self.but(**changes)) != self:
                    yield case
            except ValueError:  # such as fewer experts than top_k
                continue

    def _simplifications(self) -> Iterator[dict[str, Any]]:
        requests = self.requests
        yield from ({"requests": (rows,)} for rows in requests)
        yield from (
            {"switches": tuple(name for name in self.switches if name != off)} for off in self.switches
        )
        yield from ({"sizes": self.sizes | {name: self.spec.sizes[name][0]}} for name in self.sizes)
        yield {"requests": tuple(dataclasses.replace(rows, context=0) for rows in requests)}
        yield {"seed": 0}
        for at, rows in enumerate(requests):
            others: list[tuple[Rows, ...]] = [()]
            for name, size in vars(rows).items():
                smaller = sorted(less for less in {1, size // 2, size - 1} if 0 < less < size)
                others += [(dataclasses.replace(rows, **{name: less}),) for less in smaller]
            yield from ({"requests": requests[:at] + other + requests[at + 1 :]} for other in others)

    def describe(self) -> str:
        settings = [f"{name}={size}" for name, size in self.sizes.items()] + [f"seed={self.seed}"] * bool(
            self.seed
        )
        batch = f"{self.kernel} on {' '.join(map(_told, self.requests))}"
        return f"{', '.join([batch, *settings])}; features: {', '.join(sorted(self.features())) or 'none'}"


def _told(rows: Rows) -> str:
    fields = {"tokens": rows.tokens} | to_plain(rows)
    return f"({', '.join(f'{name}={value}' for name, value in fields.items())})"
