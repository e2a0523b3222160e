"""Chooses which of a tree's tests to run for a change, and in which order."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from vllm_harness.records.testing import PytestJob
from vllm_harness.source.checkout import Checkout
from vllm_harness.source.edited_tests import TEST_FILE, edited_tests, functions_in
from vllm_harness.source.edits import Edits
from vllm_harness.source.ranking import Ranking, loading_a_model
from vllm_harness.strategies.tree_cases import TreeTest
from vllm_harness.suites.tests.made_up_hub import write_made_up_hub

OF_BASE = "_of_base.py"  # the base's version of a test file lies beside the head's, with this ending
_NOT_FOR_TESTS = re.compile(r"(vllm|docs|rust)/|\.git")
_EDITED_SECONDS, _GUESSED_SECONDS = 45.0, 12.0  # for one turn of one file
_LEAST_SCORE, _RECORDED_SCORE, _MOST_GUESSES = 0.8, 6, 24


class PytestPlan:
    """`base` is None for an installed vLLM, which then gets the head's tests."""

    def __init__(self, edits: Edits, base: Checkout | None, head: Checkout) -> None:
        self._edits, self._head = edits, head
        self._base = base if base and any(map(TEST_FILE.fullmatch, base.blobs)) else head
        parent = self._base.as_parent_of(head)
        files = list(filter(TEST_FILE.fullmatch, parent.differing(head)))
        self._before = parent.read(files)
        self.edited = edited_tests(self._before, head.read(files))

    @functools.cached_property
    def head_files(self) -> dict[str, bytes]:
        """All that the tests may read, with the base's version of each file that loses a test."""
        old = {name.partition("::")[0] for name in (*self.edited.dropped, *self.edited.rewritten)}
        return _files_of(self._head) | {_as_of_base(file): self._before[file] for file in old}

    def base_files(self) -> dict[str, bytes]:
        return _files_of(self._base)

    def base_functions(self, file: str) -> list[str]:
        return list(functions_in(file, self._base.read([file])[file]))

    def edited_jobs(self) -> Iterator[PytestJob]:
        """The tests that the change drops come first, since a revert takes its test with it."""
        edited = self.edited
        of_base = map(_as_of_base, (*edited.dropped, *edited.rewritten))
        for file, names in _by_file([*of_base, *edited.added, *edited.edited]).items():
            yield self._job(file, names, _EDITED_SECONDS, edited.hints, is_guess=False)

    def guessed_jobs(self, recorded: Iterable[str], *, has_models: bool) -> Iterator[PytestJob]:
        """`recorded` are the test functions that have been seen to run the changed code."""
        files = self.head_files.items()
        tests = {
            name: text for name, text in files if TEST_FILE.fullmatch(name) and not name.endswith(OF_BASE)
        }
        ranking, seen = Ranking(self._edits, tests), _by_file(recorded)
        scores = ranking.files(has_models=has_models)
        for file in seen.keys() & tests.keys():
            scores[file] += _RECORDED_SCORE
        chosen = sorted(
            (file for file in scores if scores[file] >= _LEAST_SCORE), key=lambda file: (-scores[file], file)
        )
        own = {*self.edited.added, *self.edited.edited}
        for file in chosen[:_MOST_GUESSES]:
            names = sorted(ranking.functions(file), key=lambda name: name not in seen.get(file, ()))
            if wanted := tuple(name for name in names if name not in own):
                yield self._job(file, wanted, _GUESSED_SECONDS, self._hints, is_guess=True)

    def write_hub(self, folder: Path) -> None:
        """Write the Hub cache that both sides read offline."""
        from huggingface_hub import constants

        tests = (text for name, text in self.head_files.items() if name.endswith(".py"))
        tree = self._edits.head
        parsers = (
            tree.source(name).decode(errors="replace")
            for name in tree.files
            if re.search(r"parser.*\.py$", name)
        )
        write_made_up_hub(folder, Path(constants.HF_HUB_CACHE), tests, parsers)

    def _job(
        self, file: str, names: Iterable[str], seconds: float, hints: set[str], *, is_guess: bool
    ) -> PytestJob:
        with_weights = loading_a_model(file, self.head_files.get(file, b""))
        return PytestJob(
            file, tuple(names), seconds, is_guess, hints=tuple(sorted(hints)), with_weights=with_weights
        )

    @property
    def _hints(self) -> set[str]:
        return {word for word in self._edits.words if len(word) > 3}


def case_of(test: str) -> TreeTest:
    """Return the test that pytest's id on the head stands for."""
    file, colons, rest = test.partition("::")
    is_old = file.endswith(OF_BASE)
    return TreeTest(f"{file.removesuffix(OF_BASE)}.py{colons}{rest}" if is_old else test, is_old)


def _as_of_base(test: str) -> str:
    file, colons, rest = test.partition("::")
    return f"{file.removesuffix('.py')}{OF_BASE}{colons}{rest}"


def _by_file(tests: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for test in tests:
        found.setdefault(test.partition("::")[0], []).append(test)
    return found


def _files_of(side: Checkout) -> dict[str, bytes]:
    return side.read(
        path for path in side.blobs if not _NOT_FOR_TESTS.match(path) and ".." not in path.split("/")
    )
