"""Replaces the report files of a run that ends without a report, so that older ones cannot pass for it."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from vllm_harness.errors import HarnessError
from vllm_harness.files.writing import write_atomically
from vllm_harness.records.report import Report
from vllm_harness.reports.formats import RENDERERS

WRITTEN: set[Path] = set()  # the reports of this run


def report_failure(words: Sequence[str], cause: str) -> None:
    """Write `cause` to each report file that the command line names, even if it could not be parsed."""
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    own = words[: words.index("--")] if "--" in words else words
    report = Report(next(iter(own), ""), {"description": "not known"}, problems=[cause])
    for flag, name in itertools.pairwise(own):
        render, path = RENDERERS.get(flag.removeprefix("--")), Path(name)
        if render and flag.startswith("--") and not name.startswith("-") and _may_replace(path, words):
            with contextlib.suppress(HarnessError):  # the first cause is the one to tell
                write_atomically(path, render(report))


def _may_replace(path: Path, words: Sequence[str]) -> bool:
    """Not what this run has written itself, nor a file that the command also reads."""
    mentions = sum(os.path.realpath(word) == os.path.realpath(path) for word in words)
    return path not in WRITTEN and mentions == 1
