"""What the toy cannot show: the plan of a config diff, and that exported code runs on vLLM alone."""

import dataclasses
import subprocess
from pathlib import Path

import _pytest
import pytest

from vllm_harness.commands.gate.combinations import combination_streams
from vllm_harness.commands.gate.judging import Judge
from vllm_harness.commands.golden.exporting import export_golden
from vllm_harness.commands.golden.proving import reverted_target
from vllm_harness.files.known import NOTHING_KNOWN
from vllm_harness.records.events import ignore
from vllm_harness.records.report import Report
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.reports.bug_report import reproducer
from vllm_harness.runner.comparing.pair import Pair
from vllm_harness.runner.loop import Budget
from vllm_harness.runner.session import Session
from vllm_harness.source.edits import Edits
from vllm_harness.strategies.speculative.case import MethodSurvey
from vllm_harness.strategies.speculative.sampler_cases import DistributionCase, DraftRow, VerifyCase
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.suites.golden.format import built_in_folder, read_golden
from vllm_harness.targets.resolve import resolve_target
from vllm_harness.targets.target import PINNED_RELEASE
from vllm_harness.workers.environment import worker_environment

pytestmark = pytest.mark.vllm

DSPARK = read_golden(built_in_folder() / "dspark-short-draft.toml")
RUN_SCRIPTS = """
from vllm_harness.inside.speculative.handler import use_the_gpu
use_the_gpu()
import vllm
vllm.ModelRegistry.register_model("SinceAnIdlePluginIsAnError", "plugin:Model")
for script in {scripts!r}:
    with open({log!r}, "a") as log:
        try:
            exec(script, {{}})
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


@pytest.mark.parametrize(("release", "summary"), [("0.26.0", "1 failed"), (PINNED_RELEASE, "1 passed")])
def test_an_export_catches_its_bug_with_nothing_of_ours(tmp_path, release, summary):
    golden = read_golden(built_in_folder() / "dcp-refusal-is-no-assert.toml")
    exported = export_golden(dataclasses.replace(golden, check=golden.check[:1]))
    (tmp_path / "test_exported.py").write_text(exported.text)
    (tmp_path / "lent").mkdir()
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "py.py"):
        (tmp_path / "lent" / name).symlink_to(Path(_pytest.__file__).parents[1] / name)
    env = worker_environment(WorkerSpec(""), tmp_path) | {
        "PYTHONPATH": "lent",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [resolve_target(release).python, "-m", "pytest", "-q", "test_exported.py"]
    output = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    assert summary in output, output
    assert (
        release == PINNED_RELEASE or "assert '--tensor-parallel-size' in" in output
    )  # and not an error of its own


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
