"""`check --shard`: the parts add up to the whole, and a lost part is no pass."""

import json
from pathlib import Path

import pytest
import tomli_w

from .toy.suite import ToySuite, case

CRASHES = [case(fast=True, size=size) for size in range(8, 20)]


@pytest.fixture
def check(cli, toy):
    def run(name, *more, only="config,kernels,scheduler"):
        cli(
            "check",
            "--only",
            only,
            "--vllm",
            toy.name,
            "--jobs",
            "1",
            "--json",
            name,
            "--known",
            "none",
            *more,
        )
        return json.loads(Path(name).read_text())

    return run


def test_each_case_runs_in_one_shard_and_a_missing_shard_fails_the_merge(check, cli):
    whole = check("whole.json")
    parts = [check(f"{index}.json", "--shard", f"{index}/4") for index in (1, 2, 3, 4)]
    assert all(0 < part["counts"]["cases"] < whole["counts"]["cases"] / 2 for part in parts)
    assert cli("report", "1.json", "2.json", "3.json", "4.json", "--json", "all.json").status == 0
    assert json.loads(Path("all.json").read_text())["counts"] == whole["counts"]
    lost = cli("report", "1.json", "2.json", "4.json")
    assert (lost.status, "shards are missing: 3/4" in lost.out) == (2, True)


def test_a_suite_that_is_judged_as_a_whole_stays_in_one_shard(check, monkeypatch):
    monkeypatch.setattr(ToySuite, "IS_DIVISIBLE", False)
    monkeypatch.setattr(ToySuite, "gaps", lambda self, whole: ["a part never ran"] * whole)
    first, second, third = (check(f"{n}.json", "--shard", f"{n}/3", only="config") for n in (1, 2, 3))
    assert (second["exit_status"], second["counts"]["cases"]) == (2, len(ToySuite.fixed))
    assert all("nothing was tested" in report["remarks"][0] for report in (first, third))


def test_a_known_finding_is_known_in_every_shard(check, monkeypatch):
    monkeypatch.setattr(ToySuite, "fixed", CRASHES)
    (finding,) = check("whole.json", only="config")["findings"]
    entry = {key: finding[key] for key in ("id", "suite", "case")} | {"reason": "reported"}
    Path("known.toml").write_text(tomli_w.dumps({"format": 2, "finding": [entry]}))
    parts = [check(f"{n}.json", "--shard", f"{n}/2", "--known", "known.toml", only="config") for n in (1, 2)]
    assert all(part["counts"]["crashed"] and part["exit_status"] == 0 for part in parts)
    assert [item["id"] for part in parts for item in part["findings"]] == [finding["id"]] * 2
