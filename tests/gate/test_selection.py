"""Which cases `check --since` runs."""

from pathlib import Path

import pytest

from ..spine.toy.suite import ToySuite, case

REFUSAL = "        raise ValueError("
CRASH = f"        options['absent']\n{REFUSAL}"


def sizes(run):
    return sorted({options.get("size", 0) for options in run.ran})


def test_the_first_run_has_every_case_and_a_later_one_those_that_reach_the_change(gate, checkout):
    first = gate()
    assert (sizes(first), first.report["left_out"]) == ([3, 4, 95, 96], [])
    assert "the first to record" in first.out
    checkout.edit("is over", "exceeds")
    later = gate()
    assert (later.status, sizes(later)) == (0, [95, 96])
    assert later.report["left_out"] == [{"suite": "config", "cases": 2, "may_reach": False}]
    assert "Left out, since they run no changed code" in later.out
    checkout.edit(REFUSAL, CRASH)
    assert gate().status == 1
    checkout.git("checkout", ".")
    checkout.edit("import sys\n", "import sys  # a comment\n")
    idle = gate()
    assert (idle.status, idle.ran, idle.report["changed"]) == (0, [], [])
    assert "no Python statement changed" in idle.headline


@pytest.mark.parametrize("doubt", ["import", "constant", "new file", "data", "plugin"])
def test_what_the_map_cannot_judge_runs_everything(gate, checkout, doubt):
    gate()
    if doubt == "import":
        checkout.edit("import sys\n", "import sys, json\n")
    elif doubt == "constant":
        checkout.edit("free=0", "free=1")
    else:
        path = {"new file": "checkout/vllm/new.py", "data": "checkout/vllm/table.json", "plugin": "own.py"}[
            doubt
        ]
        Path(path).write_text("{}")
    assert sizes(gate(*(["--plugin", "own.py"] if doubt == "plugin" else []))) == [3, 4, 95, 96]


def test_a_record_from_an_older_tree_is_not_trusted_where_that_tree_differs(gate, checkout):
    gate()
    checkout.base = checkout.commit("tighter", "> 90", "> 3")
    checkout.edit("is over", "exceeds")
    assert 4 in sizes(gate())


def test_a_case_that_inherits_from_the_first_in_its_process_is_run_with_it(gate, checkout, monkeypatch):
    monkeypatch.setattr(ToySuite, "fixed", [case(size=95), case(size=3)])
    gate()
    checkout.edit("is over", "exceeds")
    assert sizes(gate()) == [3, 95]


def test_a_new_case_and_one_that_failed_are_never_left_out(gate, monkeypatch):
    monkeypatch.setattr(ToySuite, "fixed", [case(size=3), case(size=9, fast=True)])
    gate()
    monkeypatch.setattr(ToySuite, "fixed", [*ToySuite.fixed, case(size=20)])
    run = gate()
    assert {9, 20} <= set(sizes(run))
    assert [item["known"] for item in run.report["findings"]] == [True]


def test_a_change_to_a_suites_own_files_runs_the_cases_that_it_adds(gate, checkout, monkeypatch):
    """As an edit does to a model that no fixed case loads."""
    monkeypatch.setattr(ToySuite, "fixed", [case(size=3)])
    gate()
    monkeypatch.setattr(ToySuite, "SOURCE", "engine")
    monkeypatch.setattr(ToySuite, "fixed", [case(size=3), case(size=97)])
    checkout.edit("is over", "exceeds")
    assert gate().ran[0] == {"size": 97}


def test_a_spoiled_map_costs_only_time(gate, toy_cache):
    gate()
    (path,) = (toy_cache / "reach").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert sizes(gate()) == [3, 4, 95, 96]


def test_goldens_are_chosen_like_cases(gate, checkout):
    Path("vllm-goldens").mkdir()
    for size, verdict in ((3, "accepted"), (95, "refused")):
        check = f'{{ title = "it", case.options.size = {size}, expect.verdict = "{verdict}" }}'
        Path(f"vllm-goldens/size-{size}.toml").write_text(
            f'format = 1\nsummary = "A size."\ncheck = [{check}]'
        )
    assert len(gate(only="golden").report["goldens"]) == 2
    checkout.edit(REFUSAL, CRASH)
    run = gate(only="golden")
    assert (run.status, [item["name"] for item in run.report["goldens"]]) == (1, ["size-95"])


def test_a_budget_runs_the_nearest_first_and_says_what_it_cut(gate, checkout):
    gate()
    checkout.edit("is over", "exceeds")
    checkout.edit("import sys\n", "import sys, json\n")
    run = gate("--budget", "0.001s")
    assert sizes(run) == [95]
    assert run.status == 2
    assert "the budget ended with 3 config cases still to run" in run.report["problems"][0]


def test_a_budget_is_shared_between_shallow_cases_and_deep_ones(gate, monkeypatch):
    shallow = [
        case(size=size, colour=str(shade)).replace(upto="config")
        for size in range(80)
        for shade in range(200)
    ]
    monkeypatch.setattr(ToySuite, "fixed", [*shallow, case(size=95).replace(upto="serve")])
    run = gate("--budget", "6s")
    assert 95 in sizes(run)
    assert "the budget left out" in run.headline


def test_the_search_steers_to_a_line_that_no_fixed_case_runs(gate, checkout, monkeypatch):
    """No case has both options: one comes from the cases that got nearest, and one from the condition."""
    noise = [case(size=size, colour="red") for size in range(40)]
    monkeypatch.setattr(ToySuite, "fixed", [*noise, case(size=5, turbo=True), case(size=95)])
    checkout.edit(REFUSAL, f"        if options.get('turbo'):\n            options['absent']\n{REFUSAL}")
    run = gate()
    (finding,) = run.report["findings"]
    assert (run.status, finding["case"]["options"]["turbo"]) == (1, True)
    assert run.report["changed"][0]["not_run"] == []


def test_a_diff_compares_the_nearest_first_and_remembers_the_base(gate, harness, checkout):
    gate(only="kernels")
    checkout.edit("is over", "exceeds")
    first, again = (harness("diff", checkout.base, checkout.path, "--only", "kernels") for _ in range(2))
    assert first.ran[0] == {"size": 95}
    assert (first.ran.count({"size": 4}), again.ran.count({"size": 4})) == (2, 1)
    assert first.report["set_apart"] == again.report["set_apart"] != []
    line = checkout.line_of("exceeds")
    assert again.report["changed"] == [{"file": "vllm/engine.py", "lines": [line], "not_run": []}]


def test_a_base_that_was_edited_is_not_remembered(harness, checkout):
    arguments = ("diff", checkout.path, checkout.base, "--only", "kernels")
    assert harness(*arguments).status == 0
    checkout.edit("> 90", "> 99")
    assert harness(*arguments).status == 1
