"""A checkout of the toy, and `check --since` on it with a cache of its own."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest

from vllm_harness.suites.golden import format as golden

from ..commands.conftest import *  # noqa: F403
from ..spine.toy.suite import ToySuite, case


class Run(NamedTuple):
    status: int
    out: str
    report: dict
    ran: list  # the options of each case that started, on either side

    @property
    def headline(self):
        return self.out.splitlines()[-1]


@pytest.fixture
def checkout(repository, toy_cache):
    """Its engine is committed as the base, and `edit` changes the work tree."""
    for name in ("reach", "outcomes"):
        for path in (toy_cache / name).glob("*"):
            path.unlink()

    def edit(find, replace, file="vllm/engine.py"):
        text = (repository.path / file).read_text()
        assert find in text
        (repository.path / file).write_text(text.replace(find, replace))

    def line_of(text):
        lines = (repository.path / "vllm/engine.py").read_text().splitlines()
        return next(number for number, line in enumerate(lines, 1) if text in line)

    repository.base, repository.edit, repository.line_of = repository.commit("base"), edit, line_of
    return repository


@pytest.fixture
def harness(on_toy, log, monkeypatch, tmp_path):
    (tmp_path / "none").mkdir()
    monkeypatch.setattr(golden, "built_in_folder", lambda: tmp_path / "none")
    monkeypatch.setattr(ToySuite, "fixed", [case(size=3), case(size=4), case(size=95), case(size=96)])
    monkeypatch.setattr(ToySuite, "rounds", 1)

    def run(*arguments):
        before = len(log())
        result = on_toy(*arguments, "--known", "none", "--json", "out.json")
        ran = [options for _, options in log()[before:]]
        return Run(result.status, result.out, json.loads(Path("out.json").read_text()), ran)

    return run


@pytest.fixture
def gate(harness, checkout):
    return lambda *more, only="config": harness(
        "check", "--vllm", checkout.path, "--since", checkout.base, "--only", only, *more
    )
