"""What an oracle is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.strategies.case import Case

C = TypeVar("C", bound=Case, covariant=True)


def always(violation: Violation) -> bool:
    return True


@dataclass(frozen=True)
class Trial(Generic[C]):
    """A case with its outcome. `run` tries another case on the same target, for oracles that compare."""

    case: C
    outcome: Outcome
    run: Callable[[Case], Outcome]
    # False for a cause that is already reported: an oracle may then save itself the runs that would prove it.
    wanted: Callable[[Violation], bool] = always


Oracle = Callable[[Trial[Any]], Iterable[Violation]]
