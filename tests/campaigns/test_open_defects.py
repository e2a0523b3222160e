"""The page of open defects."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from vllm_harness.cli.try_command import serve_case
from vllm_harness.files.known import KnownFinding, built_in_list, read_known
from vllm_harness.strategies.engine.case import EngineCase


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "make_open_defects.py"))


def entry(number, case=None, **keys):
    keys = {"outage": "start", "affects": "Anyone."} | keys
    return KnownFinding(f"crash-0123-0123456{number}", "config", "It breaks.", case or EngineCase(), **keys)


def test_the_page_is_current(script):
    wanted = script["render"](read_known(built_in_list()).finding, script["LEADING"])
    assert script["PAGE"].read_text() == wanted, "run: python scripts/make_open_defects.py"


def test_an_entry_has_who_is_hit_the_upstream_report_and_a_command_for_the_same_case(script):
    case = EngineCase(
        draft="small", options={"speculative-config.method": "draft_model", "enforce-eager": True}
    )
    page = script["render"]([entry(1, case, upstream=(12345,))])
    assert "| Anyone. |" in page
    assert "[#12345](https://github.com/vllm-project/vllm/issues/12345)" in page
    words = shlex.split(page.split("`")[-4])
    assert serve_case(words[words.index("--") + 1 :]) == case


def test_causes_are_counted_once_and_made_up_configs_apart(script):
    entries = [entry(1), entry(2, same_as=entry(1).id), entry(3, made_up=True), entry(4, outage="serving")]
    page = script["render"](entries)
    assert re.findall(r"(?m)^\| (.*) \| (\d+) \|$", page) == [
        ("Dies or hangs while serving", "1"),
        ("A supported set-up cannot start", "1"),
        ("Needs a config that no published model has", "1"),
    ]
    assert all(item.id in page for item in entries)


def test_each_shared_cause_names_an_entry_that_stands_for_itself():
    known = read_known(built_in_list()).finding
    assert {item.same_as for item in known} - {""} <= {item.id for item in known if not item.same_as}


def test_the_entries_of_one_cause_are_in_one_group(script):
    known = {entry.id: entry for entry in read_known(built_in_list()).finding}
    for entry in known.values():
        assert script["group_of"](entry) == script["group_of"](known[entry.same_as or entry.id]), entry.id


def test_a_kernel_finding_counts_as_a_defect_only_if_a_caller_can_get_there():
    for entry in read_known(built_in_list()).finding:
        if entry.suite == "kernels":
            assert entry.reachable == entry.case.spec.is_reachable(entry.case), entry.id


def test_each_proposed_fix_applies_to_the_pinned_release(script, pinned_target):
    for defect in script["LEADING"]:
        assert (script["PAGE"].parents[1] / "defects" / defect["script"]).is_file()
        for edit in defect["edit"]:
            assert (pinned_target.package.parent / edit["file"]).read_text().count(edit["find"]) == 1, edit
