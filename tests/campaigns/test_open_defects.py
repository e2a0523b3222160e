"""The page of open defects."""

import runpy
import shlex
import tomllib
from pathlib import Path

import pytest

from vllm_harness.cli.try_command import serve_case
from vllm_harness.files.known import KnownFinding, built_in_list, read_known
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.case import EngineCase


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "make_open_defects.py"))


def page_of(script, case):
    entry = KnownFinding("crash-0123-01234567", "config", "It breaks.", case, "Anyone.", (123,))
    return script["render"]([entry])


def test_the_page_is_current(script):
    wanted = script["render"](read_known(built_in_list()).finding)
    assert script["PAGE"].read_text() == wanted, "run: python scripts/make_open_defects.py"


def test_an_entry_has_who_is_hit_the_upstream_report_and_a_command_for_the_same_case(script):
    case = EngineCase(
        draft="small", options={"speculative-config.method": "draft_model", "enforce-eager": True}
    )
    page = page_of(script, case)
    assert "Who can be hit: Anyone." in page
    assert "[#123](https://github.com/vllm-project/vllm/issues/123)" in page
    words = shlex.split(page.split("```")[1])
    assert serve_case(words[words.index("--") + 1 :]) == case


def test_a_case_that_no_command_can_say_is_given_whole(script):
    case = EngineCase(model_config={"sliding_window": 1})
    assert (
        Case.from_json(tomllib.loads(page_of(script, case).split("```")[1].removeprefix("toml"))["case"])
        == case
    )


def test_a_kernel_finding_counts_as_a_defect_only_if_a_caller_can_get_there():
    for entry in read_known(built_in_list()).finding:
        if entry.suite == "kernels":
            assert entry.reachable == entry.case.spec.is_reachable(entry.case), entry.id
