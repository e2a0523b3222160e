"""What the toy cannot show: the plan of a config diff, and that exported code runs on vLLM alone."""

import subprocess
import sys

import pytest

from vllm_harness.commands.gate.combinations import combination_streams
from vllm_harness.commands.gate.judging import Judge
from vllm_harness.commands.golden.proving import reverted_target
from vllm_harness.files.known import NOTHING_KNOWN
from vllm_harness.records.events import ignore
from vllm_harness.records.report import Report
from vllm_harness.reports.bug_report import reproducer
from vllm_harness.runner.comparing.pair import Pair
from vllm_harness.runner.loop import Budget
from vllm_harness.runner.session import Session
from vllm_harness.source.edits import Edits
from vllm_harness.strategies.speculative.case import MethodSurvey
from vllm_harness.strategies.speculative.sampler_cases import DistributionCase, DraftRow, VerifyCase
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.suites.golden.format import built_in_folder, read_golden
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.target import PINNED_RELEASE

pytestmark = pytest.mark.vllm

DSPARK = read_golden(built_in_folder() / "dspark-short-draft.toml")
RUN_SCRIPTS = """
import vllm
vllm.ModelRegistry.register_model("SinceAnIdlePluginIsAnError", "plugin:Model")
for script in {scripts!r}:
    with open({log!r}, "a") as log:
        try:
            exec(script, {{"__name__": "__main__"}})
            print("passed", file=log)
        except AssertionError:
            print("failed", file=log)
"""


def test_a_block_size_check_that_comes_back_is_one_change(pinned_target):
    head = reverted_target(pinned_target, DSPARK.proof.revert[0])
    edits, report = Edits(pinned_target, head), Report("diff", {})
    with Pair(edits, SuiteOptions(), jobs=1) as pair:
        judge = Judge(pair, report, NOTHING_KNOWN, ignore, Budget(), finds=False)
        for stream in combination_streams(judge, seed=0)[:2]:
            # Counted, not timed, so that a busy machine gives the same result.
            stream.advance(lambda: bool(judge.grouping.changes) or report.suites["config"].cases > 3000)
    (change,) = judge.grouping.changes
    assert (change.kind, change.case.draft) == ("newly-refused", "dspark")
    assert not judge.grouping.unsteady


def test_a_fix_is_pinned_as_a_golden_and_a_short_test(pinned_target, tmp_path):
    file, guard = "vllm/config/model.py", "elif video_pruning_rate:"
    text = (pinned_target.package.parent / file).read_text()
    before = edited_target(pinned_target, {file: text.replace(guard, "elif False:")})
    words = ["golden", "pin", before.name, PINNED_RELEASE, "--base", PINNED_RELEASE, "--jobs", "1"]
    words += ["--name", "video-pruning-needs-video", "--pytest", "test_pinned.py", "--goldens", "."]
    command = [sys.executable, "-P", "-m", "vllm_harness.cli", *words, "--budget", "15m"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (
        "video-pruning-rate" in read_golden(tmp_path / "video-pruning-needs-video.toml").check[0].case.options
    )
    test = (tmp_path / "test_pinned.py").read_text()
    assert (len(test.splitlines()) < 30, "pytest.raises" in test, "harness" in test) == (True, True, False)


def test_sampler_scripts_run_on_vllm_alone(pinned_target, tmp_path):
    """The software GPU is all that they are lent."""
    cases = [
        VerifyCase(rows=(DraftRow(("best", "other")),)),
        DistributionCase(samples=60, probabilistic=True),
    ]
    scripts = [reproducer(case).script for case in cases]
    assert not any("vllm_harness" in script for script in scripts)
    wrong = scripts[1].replace("next_token_odds(case.target,", "next_token_odds(case.draft,")
    (tmp_path / "plugin.py").write_text(
        RUN_SCRIPTS.format(scripts=[*scripts, wrong], log=str(tmp_path / "log"))
    )
    with Session(pinned_target, jobs=1) as session:
        session.run(MethodSurvey(plugins=(str(tmp_path / "plugin.py"),)))
    assert (tmp_path / "log").read_text().split() == ["passed", "passed", "failed"]
