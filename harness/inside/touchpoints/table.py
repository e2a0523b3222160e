"""Reads the table of touchpoints."""

from __future__ import annotations

import functools
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

from vllm_harness.records.touchpoints import USES, Touchpoint

_NAME = re.compile(r"([\w.()]+)(?:>=([\d.]+))?(?:<([\d.]+))?")


@functools.cache
def touchpoints() -> tuple[Touchpoint, ...]:
    return tuple(read_table(Path(__file__).with_name("table.toml").read_text()))


def read_table(text: str) -> Iterator[Touchpoint]:
    for entry in tomllib.loads(text)["entry"]:
        for use in USES:
            for owner, names in entry.get(use, {}).items():
                module, _, scope = owner.partition(":")
                for word in names.split():
                    found = _NAME.fullmatch(word)
                    assert found, word
                    name, since, until = found.groups("")
                    path = f"{scope}.{name}".lstrip(".")
                    yield Touchpoint(
                        module, path, use, entry["why"], tuple(entry["parts"].split()), since, until
                    )
