"""Aims cases at the guards that no case has reached.

A guard's conditions name settings. An option of that name moves the setting, and so does any accepted case
in which it differed from the plainest one: that is how "is_moe" comes to mean a MoE model.
"""

from __future__ import annotations

import collections
import dataclasses
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vllm_harness.strategies.engine_case import EngineCase
from vllm_harness.strategies.engine_factors import METHOD, Change, changed, speculation
from vllm_harness.strategies.models import CONFIG_ONLY, MTP_TARGETS
from vllm_harness.strategies.option_context import context_for
from vllm_harness.strategies.option_space import MADE_UP, GuardSite, Option, OptionSpace

_LARGEST_KEPT = 12  # options and other changes
_VALUES_KEPT = 6  # of one setting
_CHECKPOINT_VALUES = (1, 2, 4, 0, -1, 100_003, True, False, [1], [1, 0], [100], ["x"], [], "x", {}, None)
_HARMLESS_WORD = re.compile(r"[+-]?\w*")  # never a path or an address
_COMMON_NAMES = {"config", "value", "name", "model", "size", "len", "key", "type", "model_config"}


def _size(case: EngineCase) -> int:
    return len(case.features()) + len(case.draft_config) + (case.gpu != EngineCase().gpu)


class _Attempt(NamedTuple):
    case: EngineCase
    obstacle: GuardSite | None = None  # None if it was accepted
    message: str = ""


class Steering:
    def __init__(self, space: OptionSpace, plain_settings: Mapping[str, Any]) -> None:
        self._space, self._plain = space, plain_settings
        self._options: dict[str, list[Option]] = collections.defaultdict(list)
        for option in space.options:
            for name in {option.leaf, option.name.partition(".")[0].replace("-", "_")}:
                self._options[name].append(option)
        self._levers: dict[str, dict[str, EngineCase]] = collections.defaultdict(dict)
        self._methods, self._architectures = space.values(METHOD), set(space.architectures)
        self._neighbours = {
            (guard.file, guard.line): [
                (other.file, other.line)
                for other in space.guards
                if other.function == guard.function and abs(other.line - guard.line) < 80
            ]
            for guard in space.guards
        }
        self.reached: dict[tuple[str, int], EngineCase] = {}  # the smallest case that fired each guard
        self._guards = {(guard.file, guard.line): guard for guard in space.guards}
        self._aimed: dict[str, GuardSite] = {}
        self._attempts: dict[tuple[str, int], dict[int | None, _Attempt]] = collections.defaultdict(dict)
        self._tries: collections.Counter[tuple[str, int]] = collections.Counter()

    def learn(self, case: EngineCase, settings: Mapping[str, Any]) -> None:
        """From an accepted case."""
        self._note_attempt(_Attempt(case))
        if _size(case) > 7:
            return
        for path, value in settings.items():
            if self._plain.get(path) != value:
                section, _, name = path.rpartition(".")
                self._keep(name, repr(value), case)
                if self._plain.get(section, True) is None:  # a section that the plainest case lacks
                    self._keep(section.rpartition(".")[2], repr(settings.get(f"{section}.method")), case)

    def note_refusal(self, case: EngineCase, file: str, line: int, message: str = "") -> None:
        kept = self.reached.get((file, line))
        if kept is None or _size(case) < _size(kept):
            self.reached[file, line] = case
        self._note_attempt(_Attempt(case, self._guards.get((file, line)), message))

    def _note_attempt(self, attempt: _Attempt) -> None:
        """Keep the latest attempt for each way that a guard was missed: the next may get past that obstacle."""
        guard = self._aimed.pop(attempt.case.key(), None)
        if guard and _size(attempt.case) <= _LARGEST_KEPT and (attempt.obstacle or not attempt.message):
            self._attempts[guard.file, guard.line][attempt.obstacle and attempt.obstacle.line] = attempt

    def cases(
        self, base: EngineCase, rng: random.Random, count: int, focus: Sequence[str] = ()
    ) -> list[EngineCase]:
        """Guards that have resisted longest get the fewest tries: many need hardware or models that we lack."""
        guards = [
            guard for guard in self._space.guards if focus or (guard.file, guard.line) not in self.reached
        ]
        if focus:
            guards = [
                guard for guard in guards if set(focus) & {*guard.near, guard.function.rpartition(".")[2]}
            ]
        if not guards:
            return []
        weights = [1 / (20 + self._tries[guard.file, guard.line]) for guard in guards]
        chosen = rng.choices(guards, weights, k=count)
        self._tries.update((guard.file, guard.line) for guard in chosen)
        cases = [self._try_again(guard, rng) or self._aim(base, guard, rng) for guard in chosen]
        if base.model != "dense":
            cases = [case.replace(model=base.model, model_config=base.model_config) for case in cases]
        self._aimed = {case.key(): guard for case, guard in zip(cases, chosen, strict=True)}
        return cases

    def _try_again(self, guard: GuardSite, rng: random.Random) -> EngineCase | None:
        """One step on from an earlier attempt: around what stopped it, or nearer the guard."""
        attempts = list(self._attempts[guard.file, guard.line].values())
        if not attempts or rng.random() < 0.35:
            return None
        # Stopped just short of the guard is the most promising.
        weights = [
            1 if item.obstacle and item.obstacle.function != guard.function else 4 for item in attempts
        ]
        ((case, obstacle, message),) = rng.choices(attempts, weights)
        if obstacle and rng.random() < 0.8:
            blamed = [name for name in case.options if Option(name).leaf in obstacle.near]
            if blamed and rng.random() < 0.4:
                case = case.without_option(rng.choice(blamed))
            else:  # a refusal often lists what it would take
                hints = dataclasses.replace(
                    obstacle, constants=(*obstacle.constants, *re.findall(r"\w+", message))
                )
                case = self._nudged(case, hints, obstacle.near, rng)
            if rng.random() < 0.5:
                return case
        return self._nudged(case, guard, rng.choice((guard.near, guard.near, guard.far)), rng)

    def _nudged(
        self, case: EngineCase, guard: GuardSite, names: Sequence[str], rng: random.Random
    ) -> EngineCase:
        movable = [name for name in names if self._can_move(name)]
        if movable and rng.random() < 0.8:
            return changed(case, *self._moves(rng.choice(movable), guard, rng))
        return changed(case, *self._model_edits(guard, rng))

    def _keep(self, name: str, value: str, case: EngineCase) -> None:
        known = self._levers[name]
        if _size(case) < _size(known[value]) if value in known else len(known) < _VALUES_KEPT:
            known[value] = case

    def _aim(self, base: EngineCase, guard: GuardSite, rng: random.Random) -> EngineCase:
        changes = self._way_in(guard, rng)
        shares = (
            (guard.far, rng.choice((0.0, 0.3, 0.7))),
            (guard.near, rng.choice((0.0, 0.3, 0.6, 0.6, 0.9, 0.9))),
        )
        for names, share in shares:
            picked = [name for name in names if self._can_move(name) and rng.random() < share]
            for name in rng.sample(picked, min(len(picked), 5)):
                changes += self._moves(name, guard, rng)
        case = changed(base, *changes, *self._model_edits(guard, rng))
        if case.options and rng.random() < 0.1:
            case = case.without_option(rng.choice(list(case.options)))
        return case.replace(upto="config")

    def _can_move(self, name: str) -> bool:
        return name not in _COMMON_NAMES and bool(self._options.get(name) or self._levers.get(name))

    def _way_in(self, guard: GuardSite, rng: random.Random) -> list[Change]:
        """Start from a case that got as far as a guard nearby, or from what the code's names are about."""
        nearby = [
            case for place in self._neighbours[guard.file, guard.line] if (case := self.reached.get(place))
        ]
        if nearby and rng.random() < 0.5:
            start = rng.choice(nearby)
            dropped = rng.choice([*start.options, None])
            return [Change.to(start.without_option(dropped) if dropped else start)]
        place = f"{guard.file} {guard.function} {guard.template}".lower()
        changes = context_for(place) if rng.random() < 0.3 else []
        if "spec" in guard.file:
            named = [method for method in self._methods if method in place or method in guard.constants]
            method = rng.choice(named if named and rng.random() < 0.8 else self._methods or ("ngram",))
            changes.append(speculation(method, rng.choice((5, 5, 5, 5, 1, 2, 3, 32))))
            if method.endswith("mtp"):
                changes.append(Change(fields={"model": rng.choice(MTP_TARGETS)}))
        for name in CONFIG_ONLY:
            if name in place and f"{name}-draft" in CONFIG_ONLY:
                changes.append(Change(fields={"model": name, "draft": f"{name}-draft"}))
        return changes

    def _moves(self, name: str, guard: GuardSite, rng: random.Random) -> list[Change]:
        options, levers = self._options.get(name, []), self._levers.get(name)
        if levers and (not options or rng.random() < (0.7 if len(options) > 3 else 0.2)):
            return [Change.to(rng.choice(list(levers.values())))]
        option = rng.choice(options)
        mentioned = [value for value in option.values if value in guard.constants]
        pools = (
            mentioned,
            mentioned,
            mentioned,
            option.edges,
            option.oddities,
            *[option.values[:4]] * 2,
            option.values,
        )
        value = _with_words(rng.choice(rng.choice([pool for pool in pools if pool])), _words(guard), rng)
        numbers = [item for item in guard.constants if type(item) is int]
        if type(value) is int and numbers and rng.random() < 0.3:
            value = rng.choice(numbers) + rng.choice((-1, 0, 1))
        if option.name == METHOD:
            return [speculation(value)]
        in_place = option.name.startswith("speculative") and "spec" in guard.file
        context = context_for(option.name) if not in_place and rng.random() < 0.5 else []
        return [*context, Change.setting(option, value)]

    def _model_edits(self, guard: GuardSite, rng: random.Random) -> list[Change]:
        """Some guards read a checkpoint's config.json: give it the keys and names that they look for."""
        names = {*guard.near, *guard.far}
        if not any(re.search("hf_|architecture|model_type", name) for name in names) or rng.random() < 0.3:
            return []
        words = [word for word in _words(guard) if word.isidentifier()]
        edits: dict[str, Any] = {}
        if (architectures := [word for word in words if word in self._architectures]) and rng.random() < 0.7:
            edits["architectures"] = [rng.choice(architectures)]
        keys = [word for word in words if word.islower()]
        if keys and "model_type" in names and rng.random() < 0.3:
            edits["model_type"] = rng.choice(keys)
        keys += [key for key in keys if key in guard.template] * 3
        for key in rng.sample(keys, min(len(keys), rng.choice((0, 1, 1, 2)))):
            edits[key] = rng.choice(_CHECKPOINT_VALUES)
        on_draft = "spec" in guard.file and rng.random() < 0.7
        return [Change(draft_config=edits) if on_draft else Change(model_config=edits)]


def _words(guard: GuardSite) -> list[str]:
    return [item for item in guard.constants if isinstance(item, str) and _HARMLESS_WORD.fullmatch(item)]


def _with_words(value: Any, words: Sequence[str], rng: random.Random) -> Any:
    """The value with some of its made-up words replaced by those that the guard's code mentions."""
    if isinstance(value, dict):
        return {_with_words(key, words, rng): _with_words(item, words, rng) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_words(item, words, rng) for item in value * rng.choice((1, 1, 2))]
    return rng.choice(words) if value == MADE_UP and words and rng.random() < 0.7 else value
