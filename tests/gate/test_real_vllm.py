"""The gate from end to end, on vLLM itself."""

import dataclasses
import json
from pathlib import Path

import pytest

from vllm_harness.cli import check
from vllm_harness.cli.main import main
from vllm_harness.commands.golden.proving import reverted_target
from vllm_harness.runner.following import record
from vllm_harness.runner.following.watching import WatchedSession
from vllm_harness.source.edits import Edits
from vllm_harness.strategies.scheduler.actions import Add, Run
from vllm_harness.strategies.scheduler.case import Trace
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.suites.golden.format import built_in_folder, read_golden
from vllm_harness.targets.overlay import edited_target

DSPARK, YARN = (
    read_golden(built_in_folder() / f"{name}.toml") for name in ("dspark-short-draft", "yarn-scales-once")
)
FILE = DSPARK.proof.revert[0].edit[0].file


@pytest.fixture
def since(pinned_target, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(record, "recent_file", lambda *_: tmp_path / "map")
    monkeypatch.setattr(record, "SHIPPED", tmp_path / "none")
    goldens = [YARN, dataclasses.replace(DSPARK, check=DSPARK.check[:1])]
    monkeypatch.setattr(check, "trusted_goldens", lambda *_: goldens)

    def run(head, *more):
        sides = ["--vllm", head.name, "--since", pinned_target.name, "--base", pinned_target.name]
        words = ["check", *sides, "--only", "golden", "--jobs", "1", "--json", "out.json", *more]
        monkeypatch.setattr("sys.argv", ["vllm-harness", *words])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, json.loads(Path("out.json").read_text()), capsys.readouterr().out

    return run


def test_a_regression_lands_on_its_line_and_a_change_that_never_runs_is_called_untested(since, pinned_target):
    head = reverted_target(pinned_target, DSPARK.proof.revert[0])
    lines = (head.package.parent / FILE).read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "shorter than a block" in text)
    status, report, out = since(head, "--annotations", "notes", "--markdown", "md", "--html", "html")
    assert (status, [item["where"] for item in report["findings"]]) == (1, [DSPARK.name])
    assert report["changed"] == [{"file": FILE, "lines": [line - 1, line], "not_run": []}]
    assert f"::error file={FILE},line={line - 1}," in Path("notes").read_text()
    for text in (out, Path("md").read_text(), Path("html").read_text()):
        assert "ran 2 of 2 changed statements" in text

    # A golden that failed has no record, so only the one that held can be left out.
    model = "vllm/model_executor/models/gemma3.py"
    text = (pinned_target.package.parent / model).read_text()
    head = edited_target(pinned_target, {model: text.replace("act_fn(gate_up)", "act_fn(+gate_up)")})
    status, report, out = since(head, "--require-coverage", "50")
    assert (status, report["findings"]) == (1, [])
    assert report["left_out"] == [{"suite": "golden", "cases": 1, "may_reach": False}]
    assert "the change was not tested" in out.splitlines()[-1]


def test_a_trace_is_seen_in_the_files_that_its_suite_compiles_again(pinned_target):
    file = "vllm/v1/core/sched/scheduler.py"
    text = (pinned_target.package.parent / file).read_text()
    head = edited_target(
        pinned_target, {file: text.replace("_tokens = len(new_token_ids)", "_tokens = +len(new_token_ids)")}
    )
    with WatchedSession(Edits(pinned_target, head), SuiteOptions(), 1, everywhere=False) as session:
        assert len(session.not_run()) == 1
        assert session.run(Trace(steps=(Add(0, (Run(3),)),))).verdict == "accepted"
        assert session.not_run() == []
