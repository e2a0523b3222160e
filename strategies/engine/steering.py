"""Aims cases at the guards that no case has reached, and steps around the guards that get in the way."""

from __future__ import annotations

import collections
import dataclasses
import random
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.factors import METHOD, Change, changed, speculation
from vllm_harness.strategies.engine.levers import Levers, size_of
from vllm_harness.strategies.engine.option_context import context_for
from vllm_harness.strategies.engine.option_space import GuardSite, Option, OptionSpace
from vllm_harness.strategies.engine.profiles import CONFIG_ONLY, MTP_TARGETS

_LARGEST_KEPT = 12  # options and other changes


class _Attempt(NamedTuple):
    case: EngineCase
    obstacle: GuardSite | None = None  # None if it was accepted
    message: str = ""


class Steering:
    def __init__(self, space: OptionSpace, plain_settings: Mapping[str, object]) -> None:
        self._space, self._levers = space, Levers(space, plain_settings)
        self._methods = space.words(METHOD)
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
        self._attempts: dict[tuple[str, int], dict[GuardSite | None, _Attempt]] = collections.defaultdict(
            dict
        )
        self._tries: collections.Counter[tuple[str, int]] = collections.Counter()

    def learn(self, case: EngineCase, settings: Mapping[str, object]) -> None:
        """From an accepted case."""
        self._note_attempt(_Attempt(case))
        self._levers.learn(case, settings)

    def note_refusal(self, case: EngineCase, sites: Sequence[tuple[str, int]], message: str = "") -> None:
        """`sites` are the files and lines of the guards that fired; the first ended the case."""
        for site in sites:
            kept = self.reached.get(site)
            if kept is None or size_of(case) < size_of(kept):
                self.reached[site] = case
        self._note_attempt(_Attempt(case, self._guards.get(sites[0]), message))

    def _note_attempt(self, attempt: _Attempt) -> None:
        """Keep the latest attempt for each way of missing a guard: the next may get past its obstacle."""
        guard = self._aimed.pop(attempt.case.key(), None)
        if guard and size_of(attempt.case) <= _LARGEST_KEPT and (attempt.obstacle or not attempt.message):
            self._attempts[guard.file, guard.line][attempt.obstacle] = attempt

    def cases(
        self, base: EngineCase, rng: random.Random, count: int, focus: Sequence[str] = ()
    ) -> list[EngineCase]:
        """Guards that have resisted longest get the fewest tries: many cannot be reached at all."""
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
        movable = [name for name in names if self._levers.can_move(name)]
        if movable and rng.random() < 0.8:
            return changed(case, *self._levers.moves(rng.choice(movable), guard, rng))
        return changed(case, *self._levers.model_edits(guard, rng))

    def _aim(self, base: EngineCase, guard: GuardSite, rng: random.Random) -> EngineCase:
        changes = self._way_in(guard, rng)
        shares = (
            (guard.far, rng.choice((0.0, 0.3, 0.7))),
            (guard.near, rng.choice((0.0, 0.3, 0.6, 0.6, 0.9, 0.9))),
        )
        for names, share in shares:
            picked = [name for name in names if self._levers.can_move(name) and rng.random() < share]
            for name in rng.sample(picked, min(len(picked), 5)):
                changes += self._levers.moves(name, guard, rng)
        case = changed(base, *changes, *self._levers.model_edits(guard, rng))
        if case.options and rng.random() < 0.1:
            case = case.without_option(rng.choice(list(case.options)))
        return case.replace(upto="config")

    def _way_in(self, guard: GuardSite, rng: random.Random) -> list[Change]:
        """Start from a case that got as far as a guard nearby, or from what the code's names are about."""
        places = self._neighbours.get((guard.file, guard.line), ())
        nearby = [case for place in places if (case := self.reached.get(place))]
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
