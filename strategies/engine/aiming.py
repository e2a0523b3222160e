"""Engine cases for one function of vLLM: cases that came near it, with what it reads set otherwise."""

from __future__ import annotations

import dataclasses
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.factors import (
    METHOD,
    MODEL_VARIATIONS,
    Change,
    changed,
    speculation,
    variations_of,
)
from vllm_harness.strategies.engine.option_context import can_be_built, context_for
from vllm_harness.strategies.engine.option_space import GuardSite, Option, OptionSpace
from vllm_harness.strategies.engine.profiles import PROFILES, Config
from vllm_harness.strategies.plain import Json, Table

Move = tuple[Change, ...]

_USUAL_VALUES = 6
_TELLING_LENGTH = 7  # a shorter word in a file's name says too little
_SWITCH = re.compile(r"(is|use|has|enable|do|add|apply|tie|share|with)_|.*bias$")


@dataclass(frozen=True)
class Subject(GuardSite):
    """A changed function. `near` and `far` are the names in and around its changed statements."""

    callers: tuple[str, ...] = ()  # "file function", for those on the way to it
    way_in: tuple[str, ...] = ()  # names in the conditions under which they call it
    keys: tuple[str, ...] = ()  # of a config.json, that it reads


class Aim:
    def __init__(self, subject: Subject, space: OptionSpace, rng: random.Random) -> None:
        self._subject, self._rng = subject, rng
        self._title = f"{subject.file.removesuffix('.py')} {subject.function}"
        # The plainest name comes first, since many options share a last word, or a value.
        usable = (option for option in space.options if option.values and can_be_built(option.name))
        self._options = sorted(usable, key=lambda option: len(option.name))

    def cases(self, parents: Sequence[EngineCase], count: int, *, has_entered: bool) -> list[EngineCase]:
        """Parents that have not entered the function take more of what its names say leads there."""
        return [self._child(parent, has_entered) for parent in self._rng.choices(parents, k=count)]

    def _child(self, parent: EngineCase, has_entered: bool) -> EngineCase:
        rng, subject = self._rng, self._subject
        moves = [move for move in self._named_by(self._title) if rng.random() < (0.4 if has_entered else 0.9)]
        moves = [(item,) for item in context_for(self._title) if rng.random() < 0.7] + moves
        if not has_entered:
            further = [*self._read(subject.way_in), *self._named_by(" ".join(subject.callers))]
            moves = self._some(further, (0, 1, 2, 3)) + moves
        moves += self._some(self._read(subject.far), (0, 0, 1))
        moves += self._some(self._read(subject.near), (1, 1, 2))
        changes = [change for move in moves for change in move]
        if parent.model not in PROFILES:  # a change of profile would lose the model that it is about
            changes = [dataclasses.replace(change, fields=_without_model(change)) for change in changes]
        case = changed(parent, *changes)
        return case.replace(model_config=case.model_config | self._shape(case))

    def checkpoint_edit(self, config: Config) -> Config:
        """Another value for one key that it reads, in the part of the config that has the key."""
        if not self._subject.keys:
            return {}
        key = self._rng.choice(self._subject.keys)
        parts = [name for name, part in config.items() if isinstance(part, dict) and key in part]
        if parts and key not in config:
            part = config[name := self._rng.choice(parts)]
            return {name: part | {key: self._other_value(key, part[key])}}
        return {key: self._other_value(key, config.get(key))}

    def _other_value(self, key: str, value: Json) -> Json:
        constants = [item for item in self._subject.constants if item not in (value, *self._subject.keys)]
        alike = [item for item in constants if type(item) is type(value) or value is None]
        if isinstance(value, bool) or (value is None and _SWITCH.match(key)):
            return not value
        if isinstance(value, int | float):
            return self._rng.choice([*alike, 2 * value or 1, 2 * value or 2, type(value)(value / 2)])
        return self._rng.choice(alike if alike and self._rng.random() < 0.7 else [2, 64, None])

    def _shape(self, case: EngineCase) -> Config:
        """Head counts and sizes that are not the usual ones, and above all those that it names."""
        allowed, shape = variations_of(case.model), Config()
        for topic in ("heads", "head size", "value heads"):
            if choices := [item for item in MODEL_VARIATIONS[topic] if item in allowed]:
                named = [item for item in choices if set(item.values()) <= set(self._subject.constants)]
                shape |= self._rng.choice(choices + named * 4) if self._rng.random() < 0.5 else {}
        return shape

    def _some(self, moves: Sequence[Move], counts: Sequence[int]) -> list[Move]:
        return self._rng.sample(moves, min(len(moves), self._rng.choice(counts)))

    def _read(self, names: Sequence[str]) -> list[Move]:
        """A move for each option that is among the names, or that a name such as `lora_config` stands for."""
        sections = [name.removesuffix("_config") for name in names if name.endswith("_config")]
        read = {option.leaf: option for option in reversed(self._options) if option.leaf in names}
        # A key such as `mode` or `type` is any object's.
        moves = [self._set(option) for leaf, option in read.items() if "_" in leaf or "." not in option.name]
        return moves + [tuple(context) for context in map(context_for, sections) if context]

    def _named_by(self, text: str) -> Iterator[Move]:
        """The options, and the values of options, that a file or a function is named after."""
        words = f"_{re.sub(r'[^a-z0-9]+', '_', _snake_case(text))}_"

        def is_named(word: Json) -> bool:
            return isinstance(word, str) and len(word) >= _TELLING_LENGTH and f"_{word.lower()}_" in words

        taken: list[Json] = []
        for option in self._options:
            values = [value for value in option.values if is_named(value) and value not in taken]
            if values and ("." not in option.name or option.name == METHOD):
                taken += values
                yield self._set(option, max(values, key=lambda value: len(str(value))))
            if "_" in option.leaf and is_named(re.sub(r"^(enable|use)_", "", option.leaf)):
                yield self._set(option)

    def _set(self, option: Option, value: Json = None) -> Move:
        if value is None:
            mentioned = [item for item in option.values if item in self._subject.constants]
            value = self._rng.choice([*mentioned * 3, *option.values[:_USUAL_VALUES]])
        if option.name == METHOD:
            return (speculation(str(value)),)
        return *context_for(option.name), Change.setting(option, value)


def _without_model(change: Change) -> Table:
    return {name: value for name, value in change.fields.items() if name != "model"}


def _snake_case(text: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", text).lower()
