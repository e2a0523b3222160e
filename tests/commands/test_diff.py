"""`diff` on the toy target. Its suite stands in for `kernels`, whose cases need no survey of options."""

import json
import shlex
from pathlib import Path

import pytest

from ..spine.toy.suite import ToySuite, case

LIMIT = '    if options.get("size", 0) > 90:\n'
NEW_GUARD = """    if options.get("size", 0) > 80:
        raise ValueError(f"{options['size']} is too much")
"""
NEW_GUARD += LIMIT


@pytest.fixture
def diff(on_toy, monkeypatch):
    monkeypatch.setattr(ToySuite, "rounds", 1)
    monkeypatch.setattr(ToySuite, "fixed", [case(size=size, colour="red") for size in (3, 85, 88, 95)])

    def run(base, head, *more):
        result = on_toy("diff", base, head, "--only", "kernels", "--json", "diff.json", *more)
        return result, json.loads(Path("diff.json").read_text())

    return run


def test_a_new_guard_is_one_change_though_it_also_refuses_sooner(diff, repository):
    result, report = diff(repository.commit("base"), repository.commit("guard", LIMIT, NEW_GUARD))
    (change,) = report["changes"]
    assert (result.status, change["kind"], report["set_apart"]) == (1, "newly-refused", [])
    assert change["case"]["options"] == {"size": 85}
    assert (change["base"]["verdict"], change["head"]["verdict"]) == ("accepted", "refused")
    assert (change["head"]["stage"], change["head"]["message"]) == ("config", "85 is too much")
    assert "Newly refused (1)" in result.out


def test_a_removed_guard_is_newly_accepted(diff, repository):
    guarded = repository.commit("guard", LIMIT, NEW_GUARD)
    _, report = diff(guarded, repository.commit("no guard", NEW_GUARD, LIMIT))
    assert [change["kind"] for change in report["changes"]] == ["newly-accepted"]


def test_a_changed_condition_is_one_change(diff, repository):
    _, report = diff(repository.commit("base"), repository.commit("tighter", "> 90", "> 80"))
    assert [change["kind"] for change in report["changes"]] == ["newly-refused"]


def test_moved_lines_and_a_target_against_itself_give_no_change(diff, repository):
    base = repository.commit("base")
    for head in (repository.commit("move"), base):
        result, report = diff(base, head)
        assert (result.status, report["changes"], report["set_apart"]) == (0, [], [])
        assert report["counts"]["cases"] == 4


def test_wording_is_set_apart_and_passes(diff, repository):
    result, report = diff(repository.commit("base"), repository.commit("reword", "is over", "exceeds"))
    assert (result.status, report["changes"]) == (0, [])
    assert [change["kind"] for change in report["set_apart"]] == ["wording"]


def test_an_acknowledged_change_passes_and_another_does_not(diff, repository):
    base, head = repository.commit("base"), repository.commit("guard", LIMIT, NEW_GUARD)
    (change,) = diff(base, head)[1]["changes"]
    Path("meant.toml").write_text(f'format = 1\n[[change]]\nid = "{change["id"]}"\nreason = "agreed"')
    result, report = diff(base, repository.commit("move"), "--acknowledged", "meant.toml")
    assert (result.status, report["changes"][0]["acknowledged"]) == (0, "agreed")
    crashing = repository.commit(
        "crash", "    misbehave(options", "    options['absent']\n    misbehave(options"
    )
    assert diff(base, crashing, "--acknowledged", "meant.toml")[0].status == 1


def test_the_printed_command_shows_the_change_again(diff, repository, cli):
    (change,) = diff(repository.commit("base"), repository.commit("guard", LIMIT, NEW_GUARD))[1]["changes"]
    result = cli(*shlex.split(change["replay"])[1:])
    assert result.status == 1
    assert change["id"] in result.out


def test_a_difference_that_a_fresh_process_does_not_repeat_is_not_reported(diff, repository):
    stale = LIMIT.replace("if", "if cases_seen > 1 or")
    result, report = diff(repository.commit("base"), repository.commit("stale", LIMIT, stale))
    assert (result.status, report["changes"]) == (0, [])
    assert "a fresh process did not repeat it" in report["remarks"][0]


def test_the_work_tree_and_the_index_are_left_alone(diff, repository):
    base, head = repository.commit("base"), repository.commit("move")
    (repository.path / "vllm" / "engine.py").write_text("unfinished work")
    index = (repository.path / ".git" / "index").read_bytes()
    assert diff(base, head)[0].status == 0
    assert (repository.path / ".git" / "index").read_bytes() == index
    assert repository.git("status", "--porcelain", "--ignored") == "M vllm/engine.py"


def test_a_diff_that_compares_nothing_is_no_pass(diff, repository, monkeypatch):
    monkeypatch.setattr(ToySuite, "fixed", [case(exotic=True)])
    result, report = diff(repository.commit("base"), repository.commit("move"))
    assert (result.status, report["problems"][0]) == (2, "the kernels suite compared nothing")


def test_a_head_that_will_not_start_is_an_error(on_toy, repository):
    base, head = repository.commit("base"), repository.commit("broken", replace="import absent\n")
    assert "cannot start a worker" in on_toy("diff", base, head, "--only", "kernels").failure


def test_an_acknowledgement_needs_a_reason(on_toy):
    Path("meant.toml").write_text('format = 1\n[[change]]\nid = "stage-0123456789"\nreason = ""')
    assert "the reason is empty" in on_toy("diff", "a", "b", "--acknowledged", "meant.toml").failure
