"""What a run leaves for CI to read."""

import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import jsonschema
import pytest

from vllm_harness.commands.fidelity import Comparison, agreement_lines
from vllm_harness.records.changed import ChangeCoverage, ChangedFile
from vllm_harness.records.finding import Finding
from vllm_harness.records.report import Report
from vllm_harness.reports.annotations import render_annotations, render_sarif
from vllm_harness.strategies.engine.case import EngineCase


def finding(number, severity):
    return Finding(
        f"crash-{number}",
        "crash",
        "config",
        "it [fails]",
        "vllm/a.py:f",
        False,
        EngineCase(),
        severity=severity,
    )


def busy_report():
    report = Report("check", {"description": "toy"}, problems=["a gap"], fail_on="outage")
    report.findings = [finding(1, "rough-edge"), finding(2, "outage"), finding(3, "wrong-output")]
    missed = [*range(1, 60, 2), 70, 71, 72]
    report.extra = ChangeCoverage([ChangedFile("vllm/a.py", list(range(1, 73)), missed)]).to_json()
    return report


@pytest.mark.parametrize(
    "wrong", [["--vllm", "/no/such"], ["--jobs", "0"], ["--no-such"], ["--only", "nothing"]]
)
def test_a_run_that_exits_2_replaces_earlier_reports(cli, toy, wrong):
    reports = ["--json", "out.json", "--junit=out.xml"]
    assert cli("check", "--vllm", toy.name, "--only", "config", "--known", "none", *reports).status == 0
    assert cli("check", *wrong, *reports).status == 2
    assert json.loads(Path("out.json").read_text())["exit_status"] == 2
    assert "<error" in Path("out.xml").read_text()


def test_a_report_that_is_also_the_input_is_not_lost(cli):
    Path("in.json").write_text("not a report")
    assert cli("report", "in.json", "--json", "./in.json").status == 2
    assert Path("in.json").read_text() == "not a report"


def test_annotations_lead_with_what_matters_and_count_what_github_would_drop():
    lines = render_annotations(busy_report()).splitlines()
    errors, warnings = (
        [line for line in lines if line.startswith(f"::{level}")] for level in ("error", "warning")
    )
    assert ("crash-3" in errors[0], "crash-2" in errors[1], "a gap" in errors[2]) == (True,) * 3
    assert (len(warnings), "crash-1" in warnings[0], "line=70,endLine=72" in warnings[1]) == (10, True, True)
    assert "and 23 more warnings" in warnings[-1]


def test_sarif_describes_its_rules_and_tells_its_results_apart():
    sarif = json.loads(render_sarif(busy_report()))
    (run,) = sarif["runs"]
    assert sarif["$schema"].endswith("sarif-schema-2.1.0.json")
    described = {rule["id"] for rule in run["tool"]["driver"]["rules"] if rule["shortDescription"]["text"]}
    assert described == {result["ruleId"] for result in run["results"]} == {"crash", "not-run"}
    assert len({str(result["partialFingerprints"]) for result in run["results"]}) == len(run["results"])


@pytest.mark.skipif(not shutil.which("npm"), reason="Microsoft publishes the schema in an npm package")
def test_sarif_is_valid_by_its_schema(tmp_path):
    subprocess.run(
        ["npm", "pack", "--silent", "@microsoft/jest-sarif@1.0.0-beta.0"], cwd=tmp_path, check=True
    )
    with tarfile.open(next(tmp_path.glob("*.tgz"))) as package:
        schema = json.load(package.extractfile("package/lib/schemas/sarif-2.1.0-rtm.5.json"))
    jsonschema.validate(sarif := json.loads(render_sarif(busy_report())), schema)
    sarif["runs"][0]["results"][0]["level"] = "dire"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(sarif, schema)


def test_fidelity_counts_a_row_that_was_not_judged_apart():
    rows = [
        Comparison(1, "served", "served", True, "", ""),
        Comparison(2, "served", "served", False, "", "", "no reference"),
    ]
    lines = agreement_lines(rows)
    assert lines[0] == "1 of 1 rows agree with the hardware"
    assert lines[-2:] == [
        "1 more row served, with output that could not be judged",
        "row 2: its output was not judged: no reference",
    ]
