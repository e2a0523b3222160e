"""Shards divide a search, and `report` puts runs together again."""

import json
from pathlib import Path

import pytest

from vllm_harness.records.finding import Finding
from vllm_harness.records.outcome import ErrorSite, Outcome
from vllm_harness.records.report import GoldenResult, Report
from vllm_harness.reports.formats import RENDERERS
from vllm_harness.runner.campaign.corpus import Corpus
from vllm_harness.runner.campaign.merging import merge_reports
from vllm_harness.runner.campaign.notes import merge_notes

from ..spine.toy.suite import ToySuite, case

ID = "crash-0123-01234567"


def run(**fields):
    return Report("check", {"description": "vLLM 1.0"}, **fields)


def finding(*, known, **options):
    return Finding(ID, "crash", "config", "", "", known, case(**options))


def merged(*reports):
    return merge_reports({str(index): report for index, report in enumerate(reports)})


@pytest.fixture
def shards(cli, toy, monkeypatch):
    monkeypatch.setattr(ToySuite, "rounds", 2)
    common = ["fuzz", "config", "--vllm", toy.name, "--known", "none", "--seed", "1"]
    for index in (1, 2):
        assert (
            cli(*common, f"--shard={index}/2", f"--out=shard{index}", f"--json=shard{index}.json").status == 0
        )


def test_shards_divide_the_fixed_cases_and_draw_different_ones(shards, log):
    ran = [json.dumps(options) for _, options in log()]
    assert len(ran) == len(set(ran)) == len(ToySuite.fixed) + 2 * 10


def test_report_adds_up_folders_and_files_and_counts_a_run_once(shards, cli):
    formats = [f"--{name}=all.{name}" for name in RENDERERS]
    result = cli("report", "shard1", "shard2.json", "shard1.json", *formats)
    report = json.loads(Path("all.json").read_text())
    assert (result.status, report["counts"]["cases"], report["shards"]) == (0, 50, ["1/2", "2/2"])
    assert "in all: 1 of 1 guards fired" in result.out
    assert all(Path(f"all.{name}").stat().st_size for name in RENDERERS)


def test_a_missing_shard_is_no_pass_until_it_is_added(shards, cli):
    partial = cli("report", "shard2", "--json=partial.json")
    assert partial.status == 2
    assert "shards are missing: 1/2" in partial.out
    assert cli("report", "partial.json", "shard1").status == 0


def test_a_finding_of_several_runs_appears_once_with_its_smallest_new_case():
    known, large, small = finding(known=True), finding(known=False, a=1, b=2), finding(known=False, a=1)
    report = merged(*(run(findings=[item]) for item in (known, large, small)), run(fixed=[ID, "other"]))
    assert (report.findings, report.fixed, report.exit_status) == ([small], ["other"], 1)


def test_the_worst_of_each_golden_and_of_the_statuses_is_kept():
    holds, fails = GoldenResult("g", "holds"), GoldenResult("g", "fails")
    assert merged(run(goldens=[fails]), run(goldens=[holds])).goldens == [fails]
    assert merged(run(), run(problems=["hollow"])).exit_status == 2
    assert merged(run(failed=True), run(problems=["hollow"])).exit_status == 1


def test_a_commands_own_keys_are_kept():
    first = run(extra={"changes": [1], "stage": "build", "verdict": "refused"})
    second = run(extra={"changes": [1, 2], "stage": "build", "verdict": "accepted"})
    assert merged(first) == first
    assert merged(first, second).extra == {
        "changes": [1, 2],
        "stage": "build",
        "verdict_by_run": ["refused", "accepted"],
    }


def test_notes_add_up():
    def notes(fired, count, share, obstacle):
        return {
            "guards": [{"file": "a.py", "line": line, "fired": line in fired} for line in (1, 2, 3, 4)],
            "matrix": [{"gpu": "T4", "verdicts": {"accepted": count}}],
            "methods": {"eagle": {"runs": count, "obstacle": obstacle}},
            "nearest_miss": share,
            "smallest_detectable_bias": {"standard": share},
        }

    total = merge_notes(notes({1}, 1, 0.2, "no time"), notes({1, 3}, 2, 0.1, ""))
    assert total == notes({1, 3}, 3, 0.1, "") | {"nearest_miss": 0.2, "status": "2 of 4 guards fired (50%)"}


def test_a_corpus_keeps_the_smallest_case_of_each_behaviour_and_stops_growing():
    corpus, refused = Corpus(), Outcome("refused", "config", error=ErrorSite("ValueError", "a.py", "f", 3))
    for size in range(200, 0, -1):
        corpus.add(case(size=size), Outcome("accepted", "config"), 2)
        corpus.add(case(bad=size), refused, 1)
        corpus.add(case(exotic=size), Outcome("unsupported", "config"), 0)
    assert [entry.case for entry in corpus.entries()] == [case(bad=9), case(size=9)]
    assert Corpus(corpus.entries()).entries() == corpus.entries()
