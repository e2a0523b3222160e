"""Engine cases made from those accepted so far, and from what changed source mentions."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator, Set

from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.factors import FACTORS, Change, changed, factors_of, variations_of
from vllm_harness.strategies.engine.option_context import context_for
from vllm_harness.strategies.engine.option_space import Option, OptionSpace

Move = tuple[Change, ...]

_LARGEST_START = 8  # features; larger cases are mostly refused after one more step


def mention_count(case: EngineCase, words: Set[str]) -> int:
    """How many of a case's option names, their values and its model are among the words."""
    settings = {**case.options, **case.defaults, **case.env}
    names = {name.rpartition(".")[2].replace("-", "_") for name in settings}
    values = {value for value in settings.values() if isinstance(value, str)}
    return len((names | values | {case.model, f"is_{case.model}", f"use_{case.model}"}) & words)


class Combinations:
    def __init__(self, plain: EngineCase, spaces: Iterable[OptionSpace], words: Set[str]) -> None:
        self._plain, self._words = plain.replace(upto="config"), words
        self._options: list[Option] = []
        self._levels: list[Change] = []
        for space in spaces:
            self._options += [option for option in space.options if option not in self._options]
            levels = (level for factor in self._factors(factors_of(space)) for level in factor)
            self._levels += [level for level in levels if level not in self._levels]
        self._accepted: dict[str, EngineCase] = {}

    def note_accepted(self, case: EngineCase) -> None:
        if case.upto == "config" and case.via == "flags" and len(case.features()) <= _LARGEST_START:
            self._accepted.setdefault(case.key(), case)

    def named(self) -> Iterator[EngineCase]:
        """Each option that the words name, alone and with the options that it needs."""
        cases = ((changed(self._plain, *move), move[-1]) for move in self._settings())
        yield from (
            case for case, own in cases if mention_count(changed(EngineCase(), own), self._words - {"dense"})
        )

    def singles(self) -> Iterator[EngineCase]:
        yield self._plain
        yield from (changed(self._plain, level) for level in self._levels)

    def partner_pairs(self) -> Iterator[EngineCase]:
        """Each level that was refused by itself, with each other level."""
        for level, others in self._refused_levels():
            yield from (changed(self._plain, level, other) for other in others)

    def triples(self, rank: int) -> Iterator[EngineCase]:
        """Expert parallelism is refused without a MoE model, so no pair shows what else it clashes with.

        Such a level is joined with partner number `rank` of those that made it acceptable, and then crossed.
        """
        for level, others in self._refused_levels():
            partners = [other for other in others if self._is_accepted(level, other)]
            for partner, third in itertools.product(partners[rank : rank + 1], others):
                yield changed(self._plain, third, level, partner)

    def steps(self, rng: random.Random, count: int) -> Iterator[EngineCase]:
        """Accepted cases with one or two more changes, most of them to what the words mention."""
        starts = list(self._accepted.values()) or [self._plain]
        levels: list[Move] = [(level,) for level in self._levels]
        settings = list(self._settings())
        mentioned = [
            move for move in levels + settings if mention_count(changed(self._plain, move[-1]), self._words)
        ]
        weights = [1 + 20 * mention_count(case, self._words) ** 2 for case in starts]
        for start in rng.choices(starts, weights, k=count):
            variations: list[Move] = [(Change(model_config=config),) for config in variations_of(start.model)]
            pools = [pool for pool in (mentioned, mentioned, mentioned, levels, settings, variations) if pool]
            moves = [rng.choice(rng.choice(pools)) for _ in range(rng.choice((1, 1, 2)))]
            case = changed(start, *(change for move in moves for change in move))
            if self._plain.model != "dense":
                case = case.replace(model=self._plain.model, model_config=self._plain.model_config)
            yield case

    def _factors(self, factors: dict[str, list[Change]]) -> list[list[Change]]:
        """Another GPU needs a worker of its own, and a user's model stays."""
        fixed = ("gpu",) if self._plain.model == "dense" else ("gpu", "model")
        return [levels[1:] for name, levels in factors.items() if name not in fixed]

    def _refused_levels(self) -> Iterator[tuple[Change, list[Change]]]:
        """Each with the levels of the other factors."""
        factors = self._factors({name: list(levels.values()) for name, levels in FACTORS.items()})
        for factor in factors:
            others = [level for other in factors if other is not factor for level in other]
            yield from ((level, others) for level in factor if not self._is_accepted(level))

    def _is_accepted(self, *levels: Change) -> bool:
        return changed(self._plain, *levels).key() in self._accepted

    def _settings(self) -> Iterator[Move]:
        for option in self._options:
            context = context_for(option.name)
            for value in (*option.values[:6], *option.edges[:2]):
                yield (Change.setting(option, value),)
                yield *context, Change.setting(option, value)
