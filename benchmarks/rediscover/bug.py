"""A bug that the search is expected to find unaided."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Bug:
    name: str
    suite: str
    pattern: str  # recognises the finding by its id, place and summary; it does not steer the search
    bad: str  # the target that has the bug
    good: str | None = None  # a target on which the finding's case must be clean
    arguments: tuple[str, ...] = ()  # more options of `fuzz`, such as a plugin
    edits: tuple[tuple[str, str, str], ...] = ()  # (file, find, replace), made to both targets
