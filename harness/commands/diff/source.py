"""What differs between the source of two targets. It steers the search, and is never itself a change."""

from __future__ import annotations

import builtins
import collections
import keyword
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_harness.inside.statements import guards_of
from vllm_harness.records.outcome import ErrorSite
from vllm_harness.suites.config.plan import is_validation
from vllm_harness.targets.overlay import package_files
from vllm_harness.targets.target import Target

_WORD = re.compile(r"[A-Za-z_]\w+(?:-\w+)*")
_COMMENT = re.compile(r"(?m)(^|[ \t])#.*")
_SPREAD_CONDITION = re.compile(r"(?m)^( *)(?:if|elif|while|for) .*\(\n(?:\1 .*\n|\n)*\1\).*")
# These stand in nearly every guard, so they would point at all of them.
_EVERYWHERE = {*keyword.kwlist, *dir(builtins), "self", "cls", "config", "logger", "model", "vllm"}
_EVERYWHERE |= {f"{section}_config" for section in ("vllm", "model", "parallel", "hf", "draft_model")}
_BEYOND_VALIDATION = r"^vllm/(?!config/|engine/arg_utils|entrypoints/|v1/worker/gpu/spec_decode/.*config)"
_MANY_FILES = 40  # beyond this, only the changes to validation say anything about options


@dataclass(frozen=True)
class ChangedSource:
    files: frozenset[str]
    words: frozenset[str]  # of the changed lines, and of the conditions and definitions around them
    same_environment: bool

    @property
    def is_only_validation(self) -> bool:
        return self.same_environment and not self.touches(_BEYOND_VALIDATION)

    def touches(self, pattern: str) -> bool:
        return any(re.search(pattern, file) for file in self.files)


def changed_source(base: Target, head: Target) -> ChangedSource:
    before, after = package_files(base.package), package_files(head.package)
    names = (name for name in before.keys() | after.keys() if name.endswith(".py"))
    both = ((name, _text(before.get(name)), _text(after.get(name))) for name in names)
    texts = {name: (old, new) for name, old, new in both if old != new}
    read = [name for name in texts if len(texts) <= _MANY_FILES or is_validation(name)]
    words = frozenset(word for name in read for word in changed_words(*texts[name]))
    environments = {((target.base or target).python, target.extras) for target in (base, head)}
    return ChangedSource(frozenset(texts), words, same_environment=len(environments) == 1)


def changed_words(old: str, new: str) -> set[str]:
    """Lines are compared as a bag, so one that has only moved says nothing."""
    old_lines, new_lines = _code_lines(old), _code_lines(new)
    text = "\n".join([*_unmatched(old_lines, new_lines), *_unmatched(new_lines, old_lines)])
    return {word.replace("-", "_") for word in _WORD.findall(text)} - _EVERYWHERE


def has_guard(target: Target, site: ErrorSite) -> bool:
    """Whether a target has the statement at which the other one stopped. True where that cannot be told."""
    if site.statement == "other":
        return True
    guards = guards_of(str(target.package.parent / site.file))
    return any(
        guard.template == site.template if guard.template else guard.function == site.function
        for guard in guards
    )


def _text(path: Path | None) -> str:
    return path.read_text(errors="replace") if path and path.is_file() else ""


def _code_lines(text: str) -> list[str]:
    """With no comments and no closing brackets, and each condition on one line."""
    text = _SPREAD_CONDITION.sub(lambda found: found[1] + " ".join(found[0].split()), _COMMENT.sub("", text))
    return [line.rstrip() for line in text.splitlines() if line.strip()[:1] not in ")]}"]


def _unmatched(lines: Sequence[str], others: Sequence[str]) -> Iterator[str]:
    """Each line that the other side has fewer of, with the heads of the blocks that hold it."""
    surplus = collections.Counter(lines) - collections.Counter(others)
    by_indent: dict[int, str] = {}
    for line in lines:
        indent = len(line) - len(line.lstrip())
        by_indent = {depth: head for depth, head in by_indent.items() if depth < indent} | {indent: line}
        if line in surplus:
            yield from by_indent.values()
