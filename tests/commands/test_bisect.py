import json
from pathlib import Path

import pytest

from vllm_harness.records.outcome import Outcome
from vllm_harness.strategies.plain import to_plain
from vllm_harness.targets import history

from ..spine.toy.suite import case

GOLDEN = """
format = 1
summary = "85 is allowed."
[[check]]
title = "85"
case = { upto = "config", options = { size = 85 } }
expect = { verdict = "accepted" }
"""


@pytest.fixture
def tried(toy):
    outcome = to_plain(Outcome("accepted", "config"))
    Path("try.json").write_text(
        json.dumps({"format": 1, "case": case(size=85).to_json(), "outcome": outcome})
    )
    return "try.json"


def commits(repository, culprit, broken=()):
    made = [repository.commit("base")]
    for number in range(1, 9):
        (repository.path / "vllm" / "__init__.py").write_text("import absent" if number in broken else "")
        made.append(repository.commit(f"commit {number}", *(("> 90", "> 80") if number == culprit else ())))
    return made


@pytest.mark.parametrize("culprit", [1, 5, 8])
def test_it_finds_the_commit_with_three_probes_between_the_ends(on_toy, repository, tried, culprit):
    made = commits(repository, culprit)
    result = on_toy("bisect", tried, made[0], made[-1], "--json", "out.json")
    (boundary,) = json.loads(Path("out.json").read_text())["boundaries"]
    assert (result.status, boundary["first_changed"]["spec"]) == (0, made[culprit])
    assert f"(commit {culprit})" in result.out
    assert result.err.count("Testing") == 5


def test_a_commit_that_will_not_start_is_skipped_and_named(on_toy, repository):
    Path("size.toml").write_text(GOLDEN)
    made = commits(repository, culprit=5, broken={4})
    skipped, answer, _ = on_toy("bisect", "size.toml", made[-1], made[0]).out.splitlines()
    assert "(commit 4): cannot start a worker" in skipped
    assert "(commit 5), or at the skipped" in answer


def test_a_merge_that_brings_the_change_is_the_answer(on_toy, repository, tried):
    base = repository.commit("base")
    repository.git("switch", "--quiet", "--create", "side")
    repository.commit("on the side", "> 90", "> 80")
    repository.git("switch", "--quiet", "main")
    repository.commit("on main")
    repository.git("merge", "--quiet", "--message", "the merge", "side")
    assert "(the merge)" in on_toy("bisect", tried, base, f"{repository.path}@main").out


def test_ends_that_agree_are_an_error(on_toy, repository, tried):
    result = on_toy("bisect", tried, repository.commit("base"), repository.commit("move"))
    assert result.status == 2
    assert "behaves the same" in result.out


def test_a_release_and_a_commit_make_no_range(on_toy, repository, tried):
    assert "two release numbers" in on_toy("bisect", tried, "0.26.0", repository.commit("base")).failure


def test_releases_come_from_the_index_in_order(toy, monkeypatch):
    earlier = {"0.10.0": "0.9.2", "0.9.2": "0.9.1", "0.9.1": "0.8.0"}
    monkeypatch.setattr(history, "_release_before", earlier.get)
    steps = history.steps_between("0.10.0", "v0.8.0", print)
    assert [step.spec for step in steps] == ["0.8.0", "0.9.1", "0.9.2", "0.10.0"]
