"""Ranks a tree's tests by how likely each is to run a change, from the words that they share with it."""

from __future__ import annotations

import ast
import collections
import math
import re
from collections.abc import Iterable, Mapping

from vllm_harness.source.edited_tests import functions_in
from vllm_harness.source.edits import Edits
from vllm_harness.source.statements import changed_statements
from vllm_harness.source.users import callers_of

_NEEDS_A_MODEL = re.compile(
    rb"\b(vllm_runner|hf_runner|VllmRunner|Remote\w+Server|lm_eval|compare_\w+_settings|(Async)?LLM(?=\())\b"
)
_MOST_NAMES = 80
# What it counts for a test to import a changed module, to name changed code or a caller of that, and to have
# a path like a changed file's. Each is worth less, the more test files share it.
_IMPORT, _NAME, _CALLER, _PATH = 8, 6, 2, 6


class Ranking:
    def __init__(self, edits: Edits, tests: Mapping[str, bytes]) -> None:
        self._tests, self._changed = tests, edits.python_files
        functions = {(item.place.file, item.scope) for item in edits.statements if item.scope}
        removed = (
            item for old, new in edits.outlines(self._changed) for item in changed_statements(new, old)
        )
        names = _names([*functions, *(("", item.scope) for item in removed)])
        names |= {
            found[0]
            for item in edits.statements
            if not item.place.function and (found := re.match(r"\w+(?= ?[:=])", item.text))
        }
        callers = _names(callers_of(edits, sorted(functions)[:_MOST_NAMES])) - names
        modules = {re.sub(r"(/__init__)?\.py$", "", file).replace("/", ".") for file in self._changed}
        self._name_words = {word for name in names for word in _words(name)}
        self._clues: dict[str, float] = {}
        self._scores = collections.defaultdict[str, float](float)
        for weight, clues in ((_IMPORT, modules), (_NAME, names), (_CALLER, callers)):
            for clue in sorted(clues, key=lambda clue: (-len(clue), clue))[:_MOST_NAMES]:
                self._add_clue(clue, weight)
        self._add_paths()

    def files(self, *, has_models: bool) -> dict[str, float]:
        """Return each file's score. Without `has_models`, one that loads a model will mostly be skipped."""
        return {
            file: score if has_models or not _NEEDS_A_MODEL.search(self._tests[file]) else score / 3
            for file, score in self._scores.items()
        }

    def functions(self, file: str) -> list[str]:
        """Return the file's test functions, the likeliest first and those that load a model last."""

        def rank(name: str, parts: list[ast.AST]) -> tuple[bool, float]:
            text = "\n".join(map(ast.unparse, parts))
            score = sum(weight for clue, weight in self._clues.items() if clue in text)
            score += len(_words(name.partition("::")[2]) & self._name_words) / 2
            return bool(_NEEDS_A_MODEL.search(text.encode())), -score

        found = functions_in(file, self._tests[file])
        return sorted(found, key=lambda name: rank(name, found[name]))

    def _add_clue(self, clue: str, weight: float) -> None:
        text, word = clue.encode(), re.compile(rb"%s\b" % re.escape(clue.encode()))
        files = [file for file, source in self._tests.items() if text in source and word.search(source)]
        for file in files:
            self._clues[clue] = weight / math.sqrt(len(files))
            self._scores[file] += self._clues[clue]

    def _add_paths(self) -> None:
        """Tests often reach a parser or a backend through a registry, and are only named after it."""
        words = {file: _words(file.removesuffix(".py")) for file in self._tests}
        counts = collections.Counter(word for own in words.values() for word in own)

        def rarity(shared: Iterable[str]) -> float:
            return sum(math.log(len(words) / counts[word]) for word in shared if counts[word])

        changed = [_words("/".join(file.removesuffix(".py").split("/")[-2:])) for file in self._changed]
        wholes = [(own, rarity(own)) for own in changed[:_MOST_NAMES]]
        for file, own in words.items():
            share = max((rarity(own & other) / max(whole, 6) for other, whole in wholes), default=0)
            self._scores[file] += _PATH * share**3


def loading_a_model(file: str, source: bytes) -> tuple[str, ...]:
    """Return the file's test functions that start an engine or a server."""
    found = functions_in(file, source).items() if _NEEDS_A_MODEL.search(source) else ()
    return tuple(
        name for name, parts in found if _NEEDS_A_MODEL.search("\n".join(map(ast.unparse, parts)).encode())
    )


def _names(functions: Iterable[tuple[str, str]]) -> set[str]:
    return {name for _, scope in functions for name in scope.split(".") if len(name) > 3 and name[:2] != "__"}


def _words(text: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
    return {word.removesuffix("s") for word in re.findall("[a-z0-9]+", spaced)} - {"test", "vllm", "init"}
