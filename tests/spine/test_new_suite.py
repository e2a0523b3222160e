"""A suite is one folder and one registration: every command then knows it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PLAN = f"""
import runpy
from vllm_harness.strategies import EngineCase

class ExtraCase(EngineCase):
    SUITE = "extra"

class ExtraSuite(runpy.run_path({str(Path(__file__).parent / "toy" / "suite.py")!r})["ToySuite"]):
    NAME, rounds = "extra", 0
    fixed = [ExtraCase(options={{"size": 1}}, upto="config")]
"""
REGISTERED = """
from vllm_harness import suites
from vllm_harness.records import suite_names
suites.__path__.append(".")
suite_names.SEARCH_SUITES += ("extra",)
suite_names.ALL_SUITES += ("extra",)
from vllm_harness.cli.main import main
main()
"""
GOLDEN = """
format = 1
summary = "It is clean."
check = [{ title = "it", suite = "extra", case = {}, expect = { clean = true } }]
"""


@pytest.fixture
def harness(toy, tmp_path):
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra" / "plan.py").write_text(PLAN)

    def run(*arguments):
        done = subprocess.run([sys.executable, "-c", REGISTERED, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize(
    "command",
    ["check --only extra --vllm TOY", "fuzz extra --budget 1s --vllm TOY", "diff TOY TOY --only extra"],
)
def test_a_command_runs_it_and_offers_it(harness, toy, command):
    words = [toy.name if word == "TOY" else word for word in command.split()]
    harness(*words, "--jobs", "1", "--json", "report.json", "--html", "report.html")
    suites = json.loads(Path("report.json").read_text())["suites"]
    assert {name: suite["verdicts"] for name, suite in suites.items()} == {"extra": {"accepted": 1}}
    assert "extra" in harness(words[0], "--help")


def test_a_golden_can_name_it(harness, cli):
    Path("vllm-goldens").mkdir()
    Path("vllm-goldens/ours.toml").write_text(GOLDEN)
    assert "It is clean." in harness("golden", "list")
    assert "unknown suite 'extra'" in cli("golden", "list").failure
