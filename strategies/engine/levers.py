"""What moves each name that a guard's conditions mention.

An option of that name does, and so does any accepted case in which the setting of that name differed from the
plainest one: that is how "is_moe" comes to mean a MoE model.
"""

from __future__ import annotations

import collections
import random
import re
from collections.abc import Mapping, Sequence

from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.factors import METHOD, Change, speculation
from vllm_harness.strategies.engine.option_context import context_for
from vllm_harness.strategies.engine.option_space import MADE_UP, GuardSite, Option, OptionSpace
from vllm_harness.strategies.gpus import DEFAULT_GPU
from vllm_harness.strategies.plain import Json, Table

_LARGEST_LEVER = 7  # options and other changes
_VALUES_KEPT = 6  # of one setting
_CHECKPOINT_VALUES: tuple[Json, ...] = (
    1,
    2,
    4,
    0,
    -1,
    100_003,
    True,
    False,
    [1],
    [1, 0],
    [100],
    ["x"],
    [],
    "x",
    {},
    None,
)
_HARMLESS_WORD = re.compile(r"[+-]?\w*")  # never a path or an address
_COMMON_NAMES = {"config", "value", "name", "model", "size", "len", "key", "type", "model_config"}


def size_of(case: EngineCase) -> int:
    return len(case.features()) + len(case.draft_config) + (case.gpu != DEFAULT_GPU)


class Levers:
    def __init__(self, space: OptionSpace, plain_settings: Mapping[str, object]) -> None:
        self._plain, self._architectures = plain_settings, set(space.architectures)
        self._options: dict[str, list[Option]] = collections.defaultdict(list)
        for option in space.options:
            for name in {option.leaf, option.name.partition(".")[0].replace("-", "_")}:
                self._options[name].append(option)
        self._cases: dict[str, dict[str, tuple[int, EngineCase]]] = collections.defaultdict(dict)

    def learn(self, case: EngineCase, settings: Mapping[str, object]) -> None:
        if (size := size_of(case)) > _LARGEST_LEVER:
            return
        for path, value in settings.items():
            if self._plain.get(path) != value:
                section, _, name = path.rpartition(".")
                self._keep(name, repr(value), size, case)
                if self._plain.get(section, True) is None:  # a section that the plainest case lacks
                    self._keep(
                        section.rpartition(".")[2], repr(settings.get(f"{section}.method")), size, case
                    )

    def _keep(self, name: str, value: str, size: int, case: EngineCase) -> None:
        known = self._cases[name]
        if size < known[value][0] if value in known else len(known) < _VALUES_KEPT:
            known[value] = size, case

    def can_move(self, name: str) -> bool:
        return name not in _COMMON_NAMES and bool(self._options.get(name) or self._cases.get(name))

    def moves(self, name: str, guard: GuardSite, rng: random.Random) -> list[Change]:
        options, levers = self._options.get(name, []), self._cases.get(name)
        if levers and (not options or rng.random() < (0.7 if len(options) > 3 else 0.2)):
            return [Change.to(rng.choice(list(levers.values()))[1])]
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
        if option.members and rng.random() < 0.5:
            value = option.composed(rng.choice)
        numbers = [item for item in guard.constants if type(item) is int]
        if type(value) is int and numbers and rng.random() < 0.3:
            value = rng.choice(numbers) + rng.choice((-1, 0, 1))
        if option.name == METHOD:
            return [speculation(str(value))]
        in_place = option.name.startswith("speculative") and "spec" in guard.file
        context = context_for(option.name) if not in_place and rng.random() < 0.5 else []
        return [*context, Change.setting(option, value)]

    def model_edits(self, guard: GuardSite, rng: random.Random) -> list[Change]:
        """Some guards read a checkpoint's config.json: give it the keys and names that they look for."""
        names = {*guard.near, *guard.far}
        if not any(re.search("hf_|architecture|model_type", name) for name in names) or rng.random() < 0.3:
            return []
        words = [word for word in _words(guard) if word.isidentifier()]
        edits: Table = {}
        if (architectures := [word for word in words if word in self._architectures]) and rng.random() < 0.7:
            edits["architectures"] = [rng.choice(architectures)]
        keys = [word for word in words if word.islower()]
        if keys and "model_type" in names and rng.random() < 0.3:
            edits["model_type"] = rng.choice(keys)
        keys += [key for key in keys if key in guard.template] * 3
        for key in rng.sample(keys, min(len(keys), rng.choice((0, 1, 1, 2)))):
            # The mark tells the oracles that no checkpoint is like this, even where the key is a usual one.
            edits |= {key: rng.choice(_CHECKPOINT_VALUES), "made_up": True}
        on_draft = "spec" in guard.file and rng.random() < 0.7
        return [Change(draft_config=edits) if on_draft else Change(model_config=edits)]


def _words(guard: GuardSite) -> list[str]:
    return [item for item in guard.constants if isinstance(item, str) and _HARMLESS_WORD.fullmatch(item)]


def _with_words(value: Json, words: Sequence[str], rng: random.Random) -> Json:
    """The value with some of its made-up words replaced by those that the guard's code mentions."""
    if isinstance(value, dict):
        return {
            str(_with_words(key, words, rng)): _with_words(item, words, rng) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_with_words(item, words, rng) for item in value * rng.choice((1, 1, 2))]
    return rng.choice(words) if value == MADE_UP and words and rng.random() < 0.7 else value
