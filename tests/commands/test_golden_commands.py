"""`golden list`, `add`, `prove` and `export`."""

import ast
import json
import subprocess
from pathlib import Path

import pytest
from ruff import find_ruff_bin

from vllm_harness.cli import golden as golden_command
from vllm_harness.commands.golden.exporting import export_golden
from vllm_harness.commands.golden.proving import reverted_target
from vllm_harness.errors import HarnessError
from vllm_harness.records.outcome import Outcome
from vllm_harness.strategies.plain import to_plain
from vllm_harness.suites.golden import format as golden_module
from vllm_harness.suites.golden.format import read_golden, read_goldens
from vllm_harness.targets.overlay import edited_target

from ..spine.toy.suite import ToySuite, case

CHECK = """
[[check]]
title = "85"
case = { upto = "config", options = { size = 85 } }
expect = { verdict = "accepted" }
"""
PROOF = """
[proof]
bad = ["1.0.0"]
good = "2.0.0"
reason = "is over"
[[proof.revert]]
title = "the limit is back"
reason = "is over"
edit = [{ file = "vllm/engine.py", find = "> 90", replace = "> 80" }]
"""


@pytest.fixture
def own(cli, toy, monkeypatch, tmp_path):
    """No built-in goldens. Release 1.0.0 is a toy with a lower limit, and every other one is the toy."""
    (tmp_path / "none").mkdir()
    monkeypatch.setattr(golden_module, "built_in_folder", lambda: tmp_path / "none")
    old = edited_target(
        toy, {"vllm/engine.py": (toy.package / "engine.py").read_text().replace("> 90", "> 80")}
    )
    monkeypatch.setattr(golden_command, "resolve_target", lambda spec, say: old if spec == "1.0.0" else toy)
    return cli


def write_golden(text):
    Path("vllm-goldens").mkdir(exist_ok=True)
    Path("vllm-goldens/size.toml").write_text(f'format = 1\nsummary = "85 is allowed."\n{text}')


def write_try(tried, outcome):
    Path("try.json").write_text(
        json.dumps({"format": 1, "case": tried.to_json(), "outcome": to_plain(outcome)})
    )


def test_a_true_proof_passes_and_fills_the_table(own):
    write_golden(PROOF + CHECK)
    assert own("golden", "prove", "--trust", "--table", "table.md").status == 0
    assert "| `size` |  | 1.0.0 | 2.0.0 | 1 of 1 | proved |" in Path("table.md").read_text()


@pytest.mark.parametrize(
    ("find", "replace", "status", "words"),
    [
        ('bad = ["1.0.0"]', 'bad = ["3.0.0"]', 1, "it does not fail"),
        ('good = "2.0.0"', 'good = "1.0.0"', 1, "it fails: 85"),
        ('reason = "is over"', 'reason = "is under"', 1, "it fails, but not with 'is under'"),
        ('replace = "> 80"', 'replace = "> 89"', 1, "it does not fail"),
        ("size = 85", "size = 95", 1, "without the revert it does not hold either"),
        ('find = "> 90"', 'find = "> 91"', 2, "the revert no longer applies"),
        ("vllm/engine.py", "vllm/../toy_handler.py", 2, "the revert no longer applies"),
        ("size = 85", "exotic = true", 2, "the toy has no such part"),
    ],
)
def test_a_false_proof_does_not_pass(own, find, replace, status, words):
    write_golden((PROOF + CHECK).replace(find, replace))
    result = own("golden", "prove", "--trust")
    assert result.status == status
    assert words in result.out


def test_a_golden_with_no_proof_is_shown_as_unproved(own):
    write_golden(CHECK)
    assert "unproved" in own("golden", "list").out
    result = own("golden", "prove")
    assert (result.status, result.out.split()[:2]) == (2, ["unproved", "size"])


def test_a_users_revert_is_code_and_needs_trust(own):
    write_golden(PROOF + CHECK)
    assert "--trust" in own("golden", "prove").failure


def test_a_finding_becomes_a_golden_that_fails_until_it_is_mended(own, toy, repository, monkeypatch):
    monkeypatch.setattr(ToySuite, "fixed", [case(size=9, fast=True)])
    own("check", "--only", "config", "--known", "none", "--vllm", toy.name, "--json", "out.json")
    assert own("golden", "add", "out.json", "--name", "fast").status == 0
    assert own("check", "--only", "golden", "--vllm", toy.name).status == 1
    mended = repository.commit("mend", "None + 1", "0")
    assert own("check", "--only", "golden", "--vllm", mended, "--base", toy.name).status == 0


@pytest.mark.parametrize(("right", "statuses"), [("base", [0, 1]), ("head", [1, 0])])
def test_a_change_becomes_a_golden_of_either_side(own, on_toy, repository, monkeypatch, right, statuses):
    monkeypatch.setattr(ToySuite, "rounds", 1)
    sides = repository.commit("base"), repository.commit("tighter", "> 90", "> 80")
    on_toy("diff", *sides, "--only", "kernels", "--json", "out.json")
    report = json.loads(Path("out.json").read_text())
    releases = {"base": {"name": "2.0.0"}, "target": {"name": "1.0.0"}}
    Path("out.json").write_text(json.dumps(report | releases))
    assert own("golden", "add", "out.json", "--expect", right).status == 0
    assert [on_toy("check", "--only", "golden", "--vllm", side).status for side in sides] == statuses
    assert own("golden", "prove").status == 0


def test_nulls_and_odd_text_survive_the_round_trip(own):
    config = {"rope_scaling": None, "layers": [None, {"a": None}], "name": 'a "[check]"\n\x1b é'}
    tried = case(size=95).replace(model="mine", model_config=config)
    write_try(
        tried, Outcome("refused", "config", "The size 95 is over the limit of this toy, 90. See /tmp/x.")
    )
    own("golden", "add", "try.json", "--name", "mine", "--goldens", "elsewhere")
    (check,) = read_golden(Path("elsewhere/mine.toml")).check
    assert check.case == tried
    assert (check.expect.verdict, check.expect.message) == ("refused", ("is over the limit of this toy",))


def test_add_refuses_to_overwrite_to_escape_or_to_pin_a_crash(own):
    write_try(case(size=1), Outcome("accepted", "config"))
    assert own("golden", "add", "try.json").status == 0
    assert "exists already" in own("golden", "add", "try.json").failure
    assert "cannot name a golden" in own("golden", "add", "try.json", "--name", "../up").failure
    write_try(case(size=2), Outcome("crashed", "config", "KeyError"))
    assert "no golden should expect" in own("golden", "add", "try.json").failure


def test_every_built_in_golden_states_a_proof():
    goldens = read_goldens()
    assert len(goldens) >= 15
    assert all(
        (golden.proof.bad and golden.proof.good and golden.proof.reason) or golden.proof.revert
        for golden in goldens
    )


def test_every_revert_still_applies(pinned_target):
    reverts = [revert for golden in read_goldens() for revert in golden.proof.revert]
    assert len({reverted_target(pinned_target, revert).package for revert in reverts}) == len(reverts) >= 5


@pytest.mark.parametrize("golden", read_goldens(), ids=lambda golden: golden.name)
def test_an_export_has_a_test_or_a_reason_for_each_check(golden):
    try:
        exported = export_golden(golden)
    except HarnessError as error:
        assert "can stand alone" in str(error)
        return
    tests = [node for node in ast.parse(exported.text).body if getattr(node, "name", "").startswith("test_")]
    assert len(tests) + sum("the whole check" in line for line in exported.left_out) == len(golden.check)
    assert "vllm_harness" not in exported.text
    style = [
        "--isolated",
        "--config",
        "lint.isort.known-first-party = ['vllm']",
        "--stdin-filename",
        "test_it.py",
    ]
    for words in (["check", "--select", "E,F,UP,B,ISC,SIM,I,G"], ["format", "--diff"]):
        run = subprocess.run(
            [find_ruff_bin(), *words, *style], input=exported.text, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stdout
