"""From failing cases to findings and an exit status, through `check`."""

import json
from pathlib import Path

import pytest
import tomli_w

from vllm_harness.commands import fuzz
from vllm_harness.files.known import KnownFinding
from vllm_harness.records.finding import Violation
from vllm_harness.runner.matching import Matcher, has_all, needs_of
from vllm_harness.runner.session import Session
from vllm_harness.strategies import EngineCase
from vllm_harness.targets.overlay import edited_target

from .toy.fixtures import make_tree
from .toy.suite import ToySuite, case

CRASHES = [case(fast=True, size=size, spare=size) for size in (64, 32, 16)]


@pytest.fixture
def check(cli, toy, monkeypatch):
    def run(cases, *more):
        monkeypatch.setattr(ToySuite, "fixed", cases)
        common = [
            "--only",
            "config",
            "--vllm",
            toy.name,
            "--known",
            "none",
            "--jobs",
            "1",
            "--json",
            "out.json",
        ]
        status = cli("check", *common, *more).status
        report = json.loads(Path("out.json").read_text())
        assert report["exit_status"] == status
        return report

    return run


@pytest.fixture
def known(check):
    (finding,) = check(CRASHES)["findings"]
    entry = {key: finding[key] for key in ("id", "suite", "case")} | {"reason": "reported"}
    Path("known.toml").write_text(tomli_w.dumps({"format": 2, "finding": [entry]}))
    return finding["id"]


def options_of(report):
    return sorted((finding["case"]["options"] for finding in report["findings"]), key=sorted)


def test_one_cause_is_one_finding_shrunk_and_with_a_replay_command(check, cli):
    report = check([*CRASHES, case(size=95), case()])
    assert (report["exit_status"], options_of(report)) == (1, [{"fast": True, "size": 8}])
    assert [report["counts"][name] for name in ("cases", "crashed", "refused", "accepted")] == [5, 3, 1, 1]
    (finding,) = report["findings"]
    replay = cli(*finding["replay"].split()[1:])
    assert replay.status == 1
    assert finding["id"] in replay.out


def test_an_error_has_one_cause_whichever_layer_it_names():
    first, later, other = (
        Violation("fail-open", "vllm/a.py:load", f"ValueError: there is no 'model.{name}'", "")
        for name in ("layers.0.mlp.w1", "layers.12.mlp.w1", "layers.0.mlp.w2")
    )
    assert first.cause == later.cause != other.cause


def test_causes_with_one_symptom_are_told_apart_by_their_features(check):
    cases = [
        case(wide=True, deep=True),
        case(wide=True, deep=True, spare=1),
        case(wide=True, deep=True, odd=True),
    ]
    assert options_of(check(cases)) == [{"deep": True, "wide": True}, {"odd": True}]


def test_a_failure_that_a_fresh_process_does_not_repeat_is_no_finding(check):
    report = check([case(), case(stale=True)])
    assert (report["exit_status"], report["findings"]) == (0, [])
    assert "a fresh process did not repeat it" in report["remarks"][0]


def test_findings_are_the_same_for_any_number_of_jobs(check):
    cases = [
        *CRASHES,
        case(odd=True, size=9),
        case(deep=True, wide=True, odd=True),
        case(do="segfault", size=5),
    ]
    cases += [case(slot=slot, size=size).replace(gpu="T4") for slot in ("aa", "bb") for size in (4, 7)]
    one, three = check(cases), check(cases, "--jobs", "3")
    assert len(one["findings"]) == 6
    assert (one["findings"], one["counts"]) == (three["findings"], three["counts"])


def test_a_defect_that_hangs_every_case_ends_the_suite_early(check, log, monkeypatch):
    monkeypatch.setattr(ToySuite, "hang_seconds", 0.3)
    hanging = [case(do="hang", size=size, spare=1, wide=True) for size in range(40, 80)]
    report = check(hanging)
    (finding,) = report["findings"]
    assert (report["exit_status"], report["counts"]["cases"]) == (1, 3)
    assert "no result after" in finding["summary"]
    assert report["problems"] == ["the config suite stopped after 3 hangs, with 37 cases not run"]
    assert len(log()) <= 3 + 4 + 1  # seen, shrunk and confirmed


@pytest.mark.parametrize(
    ("keys", "title"),
    [
        ({"outage": "serving"}, "Dies or hangs while serving"),
        ({"outage": "start"}, "A supported set-up cannot start"),
        ({"outage": "late-refusal"}, "An invalid command is refused late"),
        ({"outage": "start", "made_up": True}, "Needs a config that no published model has"),
        ({}, "Outages"),
    ],
)
def test_a_stored_report_groups_known_findings_by_sort_and_root_cause(check, cli, keys, title):
    cases = [*CRASHES, case(odd=True)]
    entries = [
        {key: finding[key] for key in ("id", "suite", "case")} | {"reason": "x", "severity": "outage"} | keys
        for finding in check(cases)["findings"]
    ]
    entries[1]["same_as"] = entries[0]["id"]
    Path("known.toml").write_text(tomli_w.dumps({"format": 2, "finding": entries}))
    report = check(cases, "--known", "known.toml")
    assert [finding["severity"] for finding in report["findings"]] == ["outage"] * 2
    assert f"{title} (1 cause, 2 findings)" in cli("report", "out.json").out


def test_a_known_finding_is_shown_and_the_search_goes_on_past_it(check, known):
    quiet = check(CRASHES, "--known", "known.toml")
    assert (quiet["exit_status"], [(item["id"], item["known"]) for item in quiet["findings"]]) == (
        0,
        [(known, True)],
    )
    loud = check([*CRASHES, case(slot="aa")], "--known", "known.toml")
    assert (loud["exit_status"], loud["counts"]["new"], loud["counts"]["known"]) == (1, 1, 1)


@pytest.mark.parametrize(
    "edit", [("None + 1", "(lambda: None + 1)()"), ("None + 1", "None - 1")], ids=["moved", "reworded"]
)
def test_a_known_finding_is_recognised_where_it_has_changed(check, known, toy, tmp_path, edit):
    tree = make_tree(tmp_path / "tree", mend=edit)
    report = check(CRASHES, "--known", "known.toml", "--vllm", tree, "--base", toy.name)
    (finding,) = report["findings"]
    assert (report["exit_status"], finding["known"], report["fixed"]) == (0, True, [])
    assert finding["id"] != known


def test_another_defect_on_a_known_case_is_new(check, known, toy, tmp_path):
    tree = make_tree(tmp_path / "tree", mend=("None + 1", "(lambda: 1 / 0)()"))
    report = check(CRASHES, "--known", "known.toml", "--vllm", tree, "--base", toy.name)
    assert (report["exit_status"], report["fixed"]) == (1, [known])


def test_a_search_with_no_time_for_known_findings_replays_those_that_it_meets(cli, toy, known, monkeypatch):
    monkeypatch.setattr(fuzz, "_LEAST_REPLAY_SECONDS", 0)
    monkeypatch.setattr(fuzz, "_REPLAY_SHARE", 0)
    search = [
        "fuzz",
        "config",
        "--vllm",
        toy.name,
        "--budget",
        "2s",
        "--known",
        "none",
        "--known",
        "known.toml",
    ]
    met = cli(*search)
    assert (met.status, known in met.out, "no time to replay" in met.out) == (0, True, False)
    monkeypatch.setattr(ToySuite, "fixed", [case()])
    assert "no time to replay 1 known finding" in cli(*search).out


def test_an_id_that_another_case_still_shows_is_not_called_fixed(check, known):
    Path("known.toml").write_text(Path("known.toml").read_text().replace("size = 8", "size = 7"))
    report = check(CRASHES, "--known", "known.toml")
    assert ([finding["id"] for finding in report["findings"]], report["fixed"]) == ([known], [])


def test_a_known_finding_that_is_gone_is_reported_as_fixed(check, known, toy, tmp_path):
    tree = make_tree(tmp_path / "tree", mend=("None + 1", "1"))
    report = check(CRASHES, "--known", "known.toml", "--vllm", tree, "--base", toy.name)
    assert (report["exit_status"], report["findings"], report["fixed"]) == (0, [], [known])


@pytest.mark.parametrize(
    ("cases", "status", "problem"),
    [
        ([], 2, "tested nothing"),
        ([case(exotic=True)], 2, "tested nothing"),
        (
            [case(exotic=True), *(case(size=size) for size in range(20))],
            2,
            "nothing expects that: the toy has",
        ),
        ([case(exotic=True), case(slot="aa")], 1, "1 config case could not be tested"),
        ([case(exotic=True, expected=True), case()], 0, ""),
    ],
)
def test_a_hollow_run_is_no_pass_and_a_finding_outranks_it(check, cases, status, problem):
    report = check(cases)
    assert report["exit_status"] == status
    assert problem in " ".join(report["problems"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["fuzz", "confg"], "did you mean 'config'"),
        (["fuzz", "config", "--budget", "soon"], "not a length of time"),
        (["fuzz", "config", "--shard", "0/2"], "not a shard"),
        (["fuzz", "config", "--shard", "3/2"], "not a shard"),
        (["check", "--shard", "1/2", "--since", "0.34.0"], "use --budget"),
        (["fuzz", "config", "--stop-at", "("], "not a regular expression"),
        (["fuzz", "config", "--method", "eagle"], "belongs to the speculative suite"),
        (["fuzz", "kernels", "--values"], "belongs to the config suite"),
        (["fuzz", "config", "--values", "--model", "moe"], "try --upto run"),
        (["check", "--only", "config", "--kernel", "mine.py:f"], "belongs to the kernels suite"),
        (["try", "--gpu", "H1000", "--", "dense"], "H100"),
        (["replay", "nowhere.json"], "cannot read nowhere.json"),
        (["report", "."], "not a campaign folder"),
    ],
)
def test_bad_usage_gives_one_message(cli, arguments, words):
    assert words in cli(*arguments).failure


def test_a_report_that_cannot_be_written_is_an_error(cli, toy):
    result = cli("check", "--only", "config", "--vllm", toy.name, "--known", "none", "--json", "/dev/full")
    assert "cannot write /dev/full: No space left" in result.failure


FIRST_LINE = "    cases_seen += 1\n"


@pytest.mark.parametrize(
    "edit",
    [
        (FIRST_LINE, FIRST_LINE + "    if options.get('spare'): [None][0] + 1\n"),
        (FIRST_LINE, FIRST_LINE + "    if options.get('fast') and options.get('size'): [None][0] + 1\n"),
        ('options.get("fast") and ', ""),
        ('options.get("fast") and options.get("size", 0) >= 8', "True"),
        (
            'options.get("fast") and options.get("size", 0) >= 8:\n        return None + 1',
            "True:\n        1 / 0",
        ),
    ],
    ids=["beside it", "before it, on its own case", "widened", "widened to all", "replaced by a wider one"],
)
def test_a_known_finding_excuses_no_other_in_its_function(check, known, toy, tmp_path, edit):
    tree = make_tree(tmp_path / "tree", mend=edit)
    report = check(CRASHES, "--known", "known.toml", "--vllm", tree, "--base", toy.name)
    new = [finding["id"] for finding in report["findings"] if not finding["known"]]
    assert (report["exit_status"], len(new)) == (1, 1)
    assert new != [known]


def test_another_way_to_a_known_defect_can_be_listed_by_its_own_id(check, known, toy, tmp_path):
    tree = make_tree(
        tmp_path / "tree", mend=('options.get("fast")', '(options.get("fast") or "quick" in options)')
    )
    cases, on_tree = [*CRASHES, case(quick=True, size=9)], ["--vllm", tree, "--base", toy.name]
    (new,) = [
        item for item in check(cases, "--known", "known.toml", *on_tree)["findings"] if not item["known"]
    ]
    assert f"Same error as known finding {known}" in new["summary"]
    entry = {key: new[key] for key in ("id", "suite", "case")} | {"reason": "seen"}
    Path("more.toml").write_text(tomli_w.dumps({"format": 2, "finding": [entry]}))
    report = check(cases, "--known", "known.toml", "--known", "more.toml", *on_tree)
    assert (report["exit_status"], {item["id"] for item in report["findings"]}) == (0, {known, new["id"]})


def test_an_id_of_format_1_still_matches_even_with_a_case_that_was_not_shrunk(check, known):
    entry = {"id": known.rpartition("-")[0], "suite": "config", "reason": "old", "case": CRASHES[0].to_json()}
    Path("old.toml").write_text(tomli_w.dumps({"format": 1, "finding": [entry]}))
    report = check([*CRASHES, case(fast=True, size=8)], "--known", "old.toml")
    assert (report["exit_status"], report["counts"]["known"], report["fixed"]) == (0, 1, [])


def test_fail_on_sets_the_mildest_finding_that_fails(check):
    assert check(CRASHES, "--fail-on", "outage")["exit_status"] == 1
    milder = check(CRASHES, "--fail-on", "wrong-output")
    assert (milder["exit_status"], milder["findings"][0]["severity"]) == (0, "outage")
    assert check([case(odd=True)], "--fail-on", "wrong-output")["exit_status"] == 1


def test_what_the_base_can_run_is_never_expected_to_be_unsupported(check, toy, tmp_path):
    lose = "from vllm_harness.gpu.errors import Unsupported as U; raise U('the toy has no such part')"
    tree = make_tree(
        tmp_path / "tree", mend=(FIRST_LINE, f"{FIRST_LINE}    if 'expected' in options: {lose}\n")
    )
    report = check([case(), case(exotic=False, expected=True)], "--vllm", tree, "--base", toy.name)
    assert report["exit_status"] == 2
    assert "has no such gap" in report["problems"][0]


def test_the_entry_that_a_problem_offers_accepts_the_loss(check):
    cases = [case(), case(exotic=True)]
    (problem,) = check(cases)["problems"]
    Path("ours.toml").write_text("format = 2\n" + problem[problem.index("[[unsupported]]") :])
    assert check(cases, "--known", "ours.toml")["exit_status"] == 0


def test_a_search_with_time_runs_every_case_of_check(cli, toy, monkeypatch):
    monkeypatch.setattr(ToySuite, "rounds", 3)
    monkeypatch.setattr(ToySuite, "check_cases", lambda self: [*self.fixed, *CRASHES, case(slot="zz")])
    result = cli("fuzz", "config", "--vllm", toy.name, "--known", "none")
    assert (result.status, "'zz'" in result.out, "before it had run" in result.out) == (1, True, False)


@pytest.mark.parametrize(
    ("module", "status"),
    [
        ("import no_such_library", 1),
        ("from vllm.engine import gone", 1),
        ("1 / 0", 1),
        (None, 1),
        ("import extra_library", 0),
    ],
)
def test_an_import_that_vllm_swallows_is_a_finding_unless_a_library_is_optional(
    check, toy, tmp_path, module, status
):
    swallow = "    try: __import__('vllm.backend')\n    except Exception: 'without extra_library, then'\n"
    tree = make_tree(tmp_path / "tree", mend=(FIRST_LINE, FIRST_LINE + swallow))
    if module:
        (tree / "vllm" / "backend.py").write_text(module)
    report = check([case()], "--vllm", tree, "--base", toy.name)
    assert report["exit_status"] == status
    assert ["vllm.backend cannot be imported" in item["summary"] for item in report["findings"]] == [
        True
    ] * status


def test_a_known_wrong_value_does_not_excuse_a_case_that_the_base_gets_right(session, toy):
    pinned, beside = case(wide=True, deep=True), case(wide=True, spare=1)
    (seen,) = session.judge("config", pinned)
    entry = KnownFinding(seen.id_for(pinned), "config", "planted", pinned, needs=("wide=true",))
    source, line = (toy.package / "engine.py").read_text(), "    cases_seen += 1\n"
    planted = source.replace(line, f"{line}    options.setdefault('deep', options.get('spare'))\n")
    with Session(edited_target(toy, {"vllm/engine.py": planted}), jobs=1) as edited:
        matcher = Matcher(edited, "config", [entry])
        excuses = [matcher.excuse(item, *edited.judge("config", item)) for item in (pinned, beside)]
    assert excuses == [entry, None]


def test_wrong_output_under_one_draft_or_dtype_does_not_account_for_that_under_another():
    wrong = Violation("mismatch", "layer", "wrong output", "", by_features=True, severity="wrong-output")
    first = EngineCase(model="hybrid", draft="small", options={"dtype": "float16", "max-num-seqs": 8})
    needs = needs_of(first, wrong)
    assert has_all(first.with_options({"max-num-seqs": 4, "enforce-eager": True}), needs)
    assert not has_all(first.replace(draft="dflash"), needs)
    assert not has_all(first.with_options({"dtype": "float32"}), needs)
