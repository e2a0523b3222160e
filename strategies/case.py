"""The base of every case: frozen plain data that can be shrunk, saved and replayed anywhere."""

from __future__ import annotations

import json
import pkgutil
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from vllm_harness.strategies.plain import DataError, Table, from_plain, suggestion, to_plain

# Stored files name a case's type, so a name here is never changed or reused.
_CASE_TYPES = {
    "engine": "engine.case:EngineCase",
    "survey": "engine.option_space:Survey",
    "model": "models.case:ModelCase",
    "registry-survey": "models.case:RegistrySurvey",
    "kernel": "kernel.case:KernelCase",
    "operator": "operator.case:OperatorCase",
    "distribution": "speculative.sampler_cases:DistributionCase",
    "method-survey": "speculative.case:MethodSurvey",
    "run": "speculative.case:RunCase",
    "test": "tree_cases:TreeTest",
    "fix": "tree_cases:UndoneFix",
    "trace": "scheduler.case:Trace",
    "verify": "speculative.sampler_cases:VerifyCase",
}


@dataclass(frozen=True)
class Case:
    """Subclasses use the standard library only, and raise ValueError from `__post_init__` on bad fields."""

    TYPE: ClassVar[str]
    SUITE: ClassVar[str]  # the suite whose workers run this type

    @classmethod
    def subtype(cls, name: object) -> type[Case]:
        """The class for a stored `type` key. Without one, it is this class, or else an engine case."""
        name = getattr(cls, "TYPE", "engine") if name is None else name
        if not isinstance(name, str) or name not in _CASE_TYPES:
            raise DataError(f"unknown case type {name!r}; {suggestion(str(name), _CASE_TYPES)}")
        found: type[Case] = pkgutil.resolve_name(f"{__package__}.{_CASE_TYPES[name]}")
        return found

    @classmethod
    def from_json(cls, data: object) -> Self:
        return from_plain(cls, data, "case")

    def to_json(self) -> Table:
        return to_plain(self)

    def key(self) -> str:
        """Equal for equal cases; use it where a hash is needed."""
        return json.dumps(self.to_json(), sort_keys=True)

    def simpler(self) -> Iterator[Self]:
        """Valid cases one step simpler than this one, boldest first. Following them always ends."""
        return iter(())

    def features(self) -> frozenset[str]:
        """What the case turns on, by name and without sizes. Those that survive shrinking name a cause."""
        return frozenset()

    def traits(self) -> frozenset[str]:
        """Its features, and whatever else of it a defect may depend on, such as "gpu=T4"."""
        return self.features()

    def needs(self) -> frozenset[str]:
        """Patterns of traits, one for each thing that a case must have to be of this one's sort."""
        return frozenset(map(re.escape, self.features()))

    def describe(self) -> str:
        """One line for a person: the options or sizes that differ from the simplest case."""
        return self.key()

    def loads_code(self) -> tuple[str, ...]:
        """The parts of the case that make a worker import or run code that the case names."""
        return ()
