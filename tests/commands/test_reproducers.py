"""The steps of a bug report, run as a user would."""

import json
import os
import subprocess
import sys

import pytest

from vllm_harness.reports.bug_report import reproducer
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.speculative.case import METHOD, RunCase

HOSTILE = "'; touch ran; $(touch ran) `touch ran`\nEOF\n\"$HOME"
RECORDER = "import json, os, sys; json.dump([sys.argv[1:], dict(os.environ)], open('called', 'w'))"


@pytest.fixture
def run_steps(tmp_path):
    """Gives the arguments and the environment that `vllm` was started with."""
    (tmp_path / "vllm").write_text(f"#!{sys.executable}\n{RECORDER}")
    (tmp_path / "vllm").chmod(0o755)

    def run(case):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        subprocess.run(["sh", "-ec", reproducer(case).script], cwd=tmp_path, env=env, check=True)
        return json.loads((tmp_path / "called").read_text())

    return run


def test_whatever_a_case_holds_stays_data(run_steps, tmp_path):
    config = {"name": HOSTILE, "rope_scaling": None}
    case = EngineCase(
        HOSTILE, config, options={"served-model-name": HOSTILE}, env={"X": HOSTILE}, yaml=HOSTILE
    )
    arguments, env = run_steps(case)
    assert not (tmp_path / "ran").exists()
    assert arguments[arguments.index("--served-model-name") + 1] == env["X"] == HOSTILE
    assert json.loads((tmp_path / arguments[1] / "config.json").read_text()) == config
    assert (tmp_path / "serve.yaml").read_text() == HOSTILE


@pytest.mark.parametrize(
    "case",
    [
        EngineCase(draft="small", options={METHOD: "eagle"}),
        RunCase(options={METHOD: "eagle"}, draft={"a": 1}),
    ],
    ids=["engine", "run"],
)
def test_the_draft_gets_a_folder_too(run_steps, tmp_path, case):
    arguments, _ = run_steps(case)
    speculation = json.loads(arguments[arguments.index("--speculative-config") + 1])
    assert speculation["method"] == "eagle"
    assert (tmp_path / speculation["model"] / "config.json").is_file()


def test_what_no_command_can_give_is_said():
    assert "out-of-tree platform" in " ".join(reproducer(EngineCase(platform="out-of-tree")).notes)
