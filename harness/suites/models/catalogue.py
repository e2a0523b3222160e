"""The target's architectures, and which of them a change to its source bears on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from vllm_harness.errors import HarnessError
from vllm_harness.records.outcome import Outcome
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.models.case import Architecture, RegistrySurvey
from vllm_harness.strategies.plain import from_plain, suggestion
from vllm_harness.targets.target import Target

_REGISTRY = "vllm/model_executor/models/registry.py"
_MOST_USERS = 8  # of one changed file; some serve dozens of architectures, or are imported by all


class Catalogue:
    def __init__(self, run: Callable[[Case], Outcome], survey: RegistrySurvey) -> None:
        self._run, self._survey = run, survey
        self._described: dict[str, Architecture] = {}

    @functools.cached_property
    def all(self) -> dict[str, Architecture]:
        """Without their config classes, which take time to load."""
        return self._ask(())

    def described(self, names: Sequence[str]) -> list[Architecture]:
        if missing := tuple(name for name in names if name not in self._described):
            found = self._ask(missing)
            vars(self).setdefault("all", found)
            for name in missing:
                if name not in found:
                    raise HarnessError(
                        f"the model {name!r} is no folder, and the target registers no such architecture; "
                        f"{suggestion(name, found)}"
                    )
                self._described[name] = found[name]
        return [self._described[name] for name in names]

    def added(self, base: Target | None) -> list[str]:
        """By a plugin, or since the base."""
        before = base and _content(base, _REGISTRY)
        if not (before or self._survey.plugins):
            return []
        return [
            name
            for name, item in self.all.items()
            if item.from_plugin or (before and f'"{name}"'.encode() not in before)
        ]

    def changed(self, base: Target, target: Target) -> list[str]:
        """For each file that differs from the base's: those that it defines, and some that import it."""
        items = list(self.all.values())
        names: list[str] = []
        for file in sorted({file for item in items for file in item.files + item.imports}):
            if _content(target, file) != _content(base, file):
                owners = _nearest([item for item in items if file in item.files], file)
                importers = _nearest([item for item in items if file in item.imports], file)
                names += [item.name for item in (*owners, *importers)]
        return list(dict.fromkeys(names))

    def _ask(self, names: tuple[str, ...]) -> dict[str, Architecture]:
        outcome = self._run(RegistrySurvey(names, self._survey.gpu, plugins=self._survey.plugins))
        if outcome.verdict != "accepted":
            raise HarnessError(f"cannot read the target's architectures: {outcome.message}")
        return {item.name: item for item in from_plain(list[Architecture], outcome.facts["architectures"])}


def _nearest(users: list[Architecture], file: str) -> list[Architecture]:
    """Those that transformers has come first, since they can be compared with it."""
    users.sort(key=lambda item: (not item.in_transformers, (item.files + item.imports).index(file)))
    return users[:_MOST_USERS]


def _content(target: Target, file: str) -> bytes | None:
    path = Path(target.package.parent, file)
    return path.read_bytes() if path.is_file() else None
