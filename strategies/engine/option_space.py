"""What a target says can be configured, and where it validates it. A worker reads this off the target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from vllm_harness.strategies.case import Case
from vllm_harness.strategies.gpus import DEFAULT_GPU
from vllm_harness.strategies.plain import Json

MADE_UP = "nonesuch"


@dataclass(frozen=True)
class Survey(Case):
    """Asks a worker for the target's OptionSpace."""

    TYPE: ClassVar[str] = "survey"
    SUITE: ClassVar[str] = "config"

    gpu: str = DEFAULT_GPU
    platform: str = "cuda"
    plugins: tuple[str, ...] = ()

    def loads_code(self) -> tuple[str, ...]:
        return self.plugins


@dataclass(frozen=True)
class Option:
    name: str  # as EngineCase.options spells it, or an environment variable
    values: tuple[Json, ...] = ()  # allowed by its type and bounds, and not the default
    edges: tuple[Json, ...] = ()  # at or just past a bound
    oddities: tuple[Json, ...] = ()  # meaningless, and so tried only as far as `config`
    default: Json = None
    is_variable: bool = False
    documentation: str = ""
    members: tuple[Json, ...] = ()  # of a list, or the values of a table
    keys: tuple[str, ...] = ()  # of a table

    def composed(self, choose: Callable[[Sequence[Any]], Any]) -> Json:
        """A list or table of its members in any order, and so with repeats, gaps and contradictions."""
        items = [choose(self.members) for _ in range(choose((1, 2, 3, 4)))]
        if self.keys:
            return {choose(self.keys): item for item in items}
        if isinstance(first := items[0], str) and first[:1] in "+-" and choose((False, True)):
            items.append({"+": "-", "-": "+"}.get(first[:1], "") + first[1:])
        return items

    @property
    def leaf(self) -> str:
        """The name under which vLLM's code reads it."""
        return self.name.rpartition(".")[2].replace("-", "_")


@dataclass(frozen=True)
class GuardSite:
    """A `raise` or `assert` of vLLM's validation."""

    file: str
    line: int
    function: str
    template: str
    near: tuple[str, ...] = ()  # names in its own condition and message
    far: tuple[str, ...] = ()  # names that decide whether it is reached
    constants: tuple[Json, ...] = ()  # what those conditions compare with


@dataclass(frozen=True)
class OptionSpace:
    options: tuple[Option, ...] = ()
    left_out: tuple[tuple[str, str], ...] = ()  # a name, and the reason
    guards: tuple[GuardSite, ...] = ()
    architectures: tuple[str, ...] = ()
    triton_kernels: tuple[str, ...] = ()  # "vllm/file.py:name", for each that some code launches

    def values(self, name: str) -> tuple[Json, ...]:
        return next((option.values for option in self.options if option.name == name), ())

    def words(self, name: str) -> tuple[str, ...]:
        return tuple(map(str, self.values(name)))
