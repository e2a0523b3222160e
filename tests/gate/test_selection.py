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


EVERY = [3, 4, 95, 96]


@pytest.mark.parametrize(
    ("find", "replace", "run"),
    [
        ("import sys\n", "import sys, json\n", [3]),  # one case shows that the file still imports
        ("import time\n", "", EVERY),
        ("free=0", "free=1", EVERY),
        ("def misbehave", "def unused():\n    pass\n\n\ndef misbehave", []),
        ("cases_seen = 0\n", "cases_seen = 0\nos.getpid()\n", EVERY),
    ],
)
def test_a_change_at_the_top_of_a_file_runs_the_cases_that_use_it(gate, checkout, find, replace, run):
    gate()
    checkout.edit(find, replace)
    assert [size for size in sizes(gate()) if size in EVERY] == run


@pytest.mark.parametrize(("name", "run"), [("new.py", []), ("table.json", []), ("table.txt", EVERY)])
def test_a_new_file_runs_the_cases_that_may_read_it(gate, checkout, name, run):
    checkout.base = checkout.commit("reads", "import os\n", "import os\nTABLES = '*.txt'  # and no .json\n")
    gate()
    (checkout.path / "vllm" / name).write_text("{}")
    assert sizes(gate()) == run


def test_nothing_is_left_out_with_a_plugin(gate):
    gate()
    Path("own.py").touch()
    assert sizes(gate("--plugin", "own.py")) == EVERY


def test_the_record_survives_a_base_that_moves_elsewhere(gate, checkout):
    gate()
    (checkout.path / "vllm/table.json").write_text("{}")
    checkout.commit("an import", "import sys\n", "import sys, json\n")
    checkout.base = checkout.commit(
        "a helper", "def misbehave(action):\n", "def misbehave(action):\n    pass\n"
    )
    checkout.edit("is over", "exceeds")
    assert sizes(gate()) == [95, 96]


def test_a_file_that_only_the_wheel_has_is_no_change(harness, checkout, toy):
    (built := toy.package / "vllm-rs").write_text("a program")
    try:
        run = [
            harness("check", "--vllm", checkout.path, "--since", toy.name, "--only", "config") for _ in "12"
        ][1]
    finally:
        built.unlink()
    assert (run.status, run.ran) == (0, [])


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


def test_a_new_case_and_one_that_a_change_broke_are_never_left_out(gate, checkout, monkeypatch):
    monkeypatch.setattr(ToySuite, "fixed", [case(size=3), case(size=95)])
    checkout.edit("options['size']", "options['sise']")
    assert gate().status == 1
    checkout.base = checkout.commit("typo")
    monkeypatch.setattr(ToySuite, "fixed", [*ToySuite.fixed, case(size=20)])
    run = gate()
    assert sizes(run) == [20, 95]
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


def test_a_budget_is_a_deadline_that_gives_up_the_running_case(gate, checkout, monkeypatch):
    monkeypatch.setattr(ToySuite, "fixed", [case(size=95, do="hang", seconds=600), case(size=96)])
    checkout.edit("is over", "exceeds")
    run = gate("--budget", "5s")
    assert (run.status, run.report["findings"], sizes(run)) == (2, [], [95])  # it is no hang
    assert "the budget ended with 2 config cases still to run" in run.report["problems"][0]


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


@pytest.mark.parametrize("on_base", ["pass", "options['absent']"])
def test_what_a_search_meets_is_a_finding_only_if_the_base_passes_it(gate, checkout, monkeypatch, on_base):
    monkeypatch.setattr(ToySuite, "fixed", [case(size=95)])
    monkeypatch.setattr(ToySuite, "fuzz_cases", lambda _, seed, number: [case(size=95, turbo=True)][number:])
    checkout.edit(REFUSAL, f"        if options.get('turbo'):\n            {on_base}\n{REFUSAL}")
    checkout.base = checkout.commit("turbo")
    checkout.edit(f"            {on_base}\n", "            options['absent'] + 1\n")
    run = gate("--budget", "60s")
    assert {"size": 95, "turbo": True} in run.ran
    assert (run.status, len(run.report["findings"])) == ((1, 1) if on_base == "pass" else (0, 0))


def test_a_defect_of_the_base_is_not_shrunk_and_its_case_is_recorded(gate, checkout, monkeypatch):
    monkeypatch.setattr(ToySuite, "fixed", [case(size=5, turbo=True, colour="red"), case(size=95)])
    checkout.edit(
        '    if options.get("size"',
        "    options.get('turbo') and options['absent']\n    if options.get(\"size\"",
    )
    checkout.base = checkout.commit("turbo")
    checkout.edit("is over", "exceeds")
    first, again = gate(), gate()
    assert [(item["known"], item["case"]["options"]["colour"]) for item in first.report["findings"]] == [
        (True, "red")
    ]
    assert sum("turbo" in options for options in first.ran) == 2
    assert (first.status, again.status, sum("turbo" in options for options in again.ran)) == (0, 0, 0)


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
