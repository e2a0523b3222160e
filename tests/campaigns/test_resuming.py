"""A campaign folder loses nothing, however its search ends."""

import contextlib
import errno
import json
import os
import random
import re
import shlex
import signal
import time
from pathlib import Path

import pytest

from vllm_harness.files import writing
from vllm_harness.runner import triage
from vllm_harness.runner.campaign.folder import Campaign

from ..spine.toy.fixtures import make_tree, wait_for
from ..spine.toy.suite import ToySuite, case

OUT = Path("campaign")


@pytest.fixture
def arguments(toy):
    return ["fuzz", "config", "--vllm", toy.name, "--known", "none", "--jobs", "1", "--out", OUT]


@pytest.fixture
def fuzz(cli, arguments):
    def run(*more):
        status = cli(*arguments, "--json", "report.json", *more).status
        report = json.loads(Path("report.json").read_text())
        assert status == report["exit_status"]
        return report

    return run


@pytest.fixture
def one_defect(monkeypatch):
    monkeypatch.setattr(ToySuite, "fixed", [case(size=1), case(size=95), case(size=40, fast=True, spare=1)])
    monkeypatch.setattr(ToySuite, "rounds", 1)


def saved_ids(folder="findings"):
    return sorted(path.stem for path in (OUT / folder).glob("*.json"))


def test_a_finding_is_saved_in_the_folder_and_replays(fuzz, cli, one_defect):
    (finding,) = fuzz()["findings"]
    assert saved_ids() == [finding["id"]]
    assert cli(*finding["replay"].split()[1:]).status == 1
    (command,) = re.findall(r"vllm-harness (replay .*)", cli("report", OUT.rename("moved here")).out)
    assert cli(*shlex.split(command)).status == 1


def test_saved_failures_run_first_then_the_corpus_then_later_rounds(fuzz, log, one_defect, monkeypatch):
    first = fuzz()
    before = len(log())
    monkeypatch.setattr(ToySuite, "rounds", 6)  # the first run went past four, between the slices of `check`
    second = fuzz()
    resumed = [options for _, options in log()[before:]]
    assert resumed[0] == first["findings"][0]["case"]["options"]
    assert sorted(options["size"] for options in resumed[1:4]) == [1, 40, 95]
    assert ["salt" in options for options in resumed[4:]] == [True] * 10
    assert second["findings"] == first["findings"]
    assert second["counts"]["cases"] == second["suites"]["config"]["notes"]["observed"] == 3 + 3 + 10


def test_a_round_that_was_cut_short_goes_on_where_it_stopped(fuzz, log, monkeypatch):
    monkeypatch.setattr(ToySuite, "fixed", [case(size=size, seconds=0.03) for size in range(10, 30)])
    monkeypatch.setattr(ToySuite, "rounds", 1)
    assert 0 < fuzz("--budget", "0.2s")["counts"]["cases"] < 20
    fuzz()
    in_corpus = 10
    assert sorted(options["size"] for _, options in log()) == [in_corpus, *range(10, 30)]


def test_a_failure_seen_just_before_ctrl_c_is_shrunk_on_resuming(
    fuzz, cli, arguments, one_defect, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(triage.Triage, "process", interrupt)
        assert cli(*arguments).status == 130
    unfinished = cli("report", OUT)
    assert unfinished.status == 2
    assert "not yet shrunk" in unfinished.out
    (OUT / "corpus" / "config.json").unlink()
    (finding,) = fuzz()["findings"]
    assert finding["case"]["options"] == {"fast": True, "size": 10}
    assert not list(OUT.glob("sightings/*/*"))


@pytest.mark.parametrize("writes_that_fit", range(6))
def test_a_disk_that_fills_at_any_write_loses_nothing(
    fuzz, cli, arguments, one_defect, monkeypatch, writes_that_fit
):
    room = iter(range(writes_that_fit))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(writing.os, "fsync", fsync)
        full = cli(*arguments)
    if writes_that_fit < 5:
        assert full.status == 2
        assert full.err.count("No space left on device") == 1
    (finding,) = fuzz()["findings"]
    assert saved_ids() == [finding["id"]]
    assert not list(OUT.rglob("*.partial"))


def test_a_mended_defect_moves_to_fixed_and_back_when_it_returns(fuzz, toy, one_defect, tmp_path):
    (finding,) = fuzz()["findings"]
    tree = make_tree(tmp_path / "tree", mend=("None + 1", "1"))
    mended = fuzz("--vllm", tree, "--base", toy.name)
    assert (mended["exit_status"], saved_ids(), saved_ids("fixed")) == (0, [], [finding["id"]])
    assert any("no longer reproduces" in remark for remark in mended["remarks"])
    assert any("counts start again" in remark for remark in mended["remarks"])
    assert (fuzz()["exit_status"], saved_ids(), saved_ids("fixed")) == (1, [finding["id"]], [])


def test_suites_share_the_budget_and_the_folder(cli, arguments):
    assert cli(*arguments, "kernels", "--budget", "2s").status == 0
    assert cli(*arguments[:1], "speculative", *arguments[2:], "--budget", "0.2s").status == 0
    suites = Campaign(OUT).report().suites
    assert sorted(suites) == ["config", "kernels", "speculative"]
    assert all(suite.cases for suite in suites.values())


def test_each_run_prints_a_fresh_seed_even_in_ci(cli, arguments, one_defect, monkeypatch):
    monkeypatch.setenv("CI", "true")
    assert len({re.search(r"seed (\d+)", cli(*arguments[:-2]).err)[1] for _ in range(2)}) == 2


def test_a_folder_in_use_is_refused(cli, arguments):
    with Campaign(OUT).locked():
        second = cli(*arguments)
    assert second.status == 2
    assert "another run is using" in second.err


def test_a_folder_of_a_newer_format_is_refused_and_left_alone(cli, arguments):
    OUT.mkdir()
    (OUT / "campaign.json").write_text('{"format": 3}')
    assert "format 3 is newer" in cli(*arguments).err
    assert (OUT / "campaign.json").read_text() == '{"format": 3}'


def test_ctrl_c_still_reports_what_was_found(processes, arguments, monkeypatch):
    monkeypatch.setenv("TOY_DEFECT_ODDS", "0.3")
    process = processes.start(*arguments, "--json", "report.json")
    wait_for(saved_ids)
    process.send_signal(signal.SIGINT)
    assert "vllm-harness replay" in process.communicate(timeout=60)[0]
    assert process.returncode == 130
    assert json.loads(Path("report.json").read_text())["findings"]


def test_twenty_kills_lose_no_finding_spoil_no_file_and_leave_no_process(
    processes, arguments, log, cli, monkeypatch
):
    monkeypatch.setenv("TOY_DEFECT_ODDS", "0.15")
    chance, announced, cases = random.Random(7), set(), 0
    for turn in range(10):
        before, saved = len(log()), len(saved_ids())
        controller = processes.start(*arguments, "--jobs", "2")
        # Every other time, wait for a new finding, so that there is something to lose on a busy machine too.
        wait_for((lambda: len(saved_ids()) > saved) if turn % 2 else (lambda: len(log()) > before))  # noqa: B023
        time.sleep(chance.uniform(0, 0.4))
        with contextlib.suppress(ProcessLookupError):
            os.kill(chance.choice(wait_for(processes.workers)), signal.SIGKILL)
        time.sleep(chance.uniform(0, 0.6))
        assert controller.poll() is None
        controller.kill()
        announced.update(re.findall(r"found (\S+):", controller.communicate()[0]))
        wait_for(lambda: not processes.workers())
        for path in OUT.rglob("*.json"):
            assert json.loads(path.read_text())["format"] in (1, 2)
        report = Campaign(OUT).report()
        assert announced <= {finding.id for finding in report.findings}
        assert report.suites["config"].cases >= cases
        cases = report.suites["config"].cases

    seen = {item.options["slot"] for item in Campaign(OUT).failing_cases(["config"])}
    assert cli(*arguments, "--budget", "0.1s").status == 1
    report = Campaign(OUT).report()
    slots = [finding.case.options["slot"] for finding in report.findings]
    assert len(slots) == len(set(slots)) >= len(seen) > 1
    assert seen <= set(slots)
    assert {finding.case.features() for finding in report.findings} == {frozenset({"slot"})}
    assert not (report.problems or saved_ids("fixed") or list(OUT.rglob("*.partial")))
