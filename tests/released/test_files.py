"""Files that a release wrote still open whole, and still mean what they meant."""

import dataclasses
import json
import shutil
import tomllib
from pathlib import Path

import pytest

from vllm_harness.commands.fuzz import run_fuzz
from vllm_harness.commands.replay import run_replay
from vllm_harness.files.findings import read_findings
from vllm_harness.files.hardware import read_hardware_rows
from vllm_harness.files.known import read_known
from vllm_harness.files.reports import read_report
from vllm_harness.files.saved import read_saved
from vllm_harness.reports.formats import RENDERERS
from vllm_harness.reports.json_report import report_to_json
from vllm_harness.runner.campaign.folder import Campaign
from vllm_harness.runner.matching import Matcher
from vllm_harness.runner.session import Session
from vllm_harness.strategies.plain import to_plain
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.suites.golden.format import read_golden

STORED = Path(__file__).parent / "0.1.0"
REPORTS = [*sorted(STORED.parent.glob("*/reports/*.json")), STORED / "finding.json"]
REWRITTEN = ("format", "replay")  # a stored command is someone's text, and is made afresh


def lost(stored, read, place=""):
    """The places at which `read` lacks something of `stored`. It may have more keys."""
    if isinstance(stored, dict) and isinstance(read, dict):
        kept = {key: value for key, value in stored.items() if key not in REWRITTEN}
        return [at for key, value in kept.items() for at in lost(value, read.get(key, ...), f"{place}.{key}")]
    if isinstance(stored, list) and isinstance(read, list | tuple) and len(stored) == len(read):
        return [
            at for index, item in enumerate(stored) for at in lost(item, read[index], f"{place}[{index}]")
        ]
    return [] if stored == read else [place]


def whole(value):
    """As plain data, with the fields that are at their defaults."""
    if dataclasses.is_dataclass(value):
        fields = {field.name: whole(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return fields | {"type": getattr(value, "TYPE", None)}
    return [whole(item) for item in value] if isinstance(value, tuple) else value


def stored_json(path):
    return json.loads(path.read_text())


def test_a_loss_is_seen():
    assert lost({"a": [{"b": 1}], "c": 2, "d": [1]}, {"a": [{"b": 0}], "d": [], "e": 3}) == [
        ".a[0].b",
        ".c",
        ".d",
    ]


@pytest.mark.parametrize("path", REPORTS, ids=lambda path: str(path.relative_to(STORED.parent)))
def test_a_report_opens_whole(path, cli):
    stored = stored_json(path)
    assert lost(stored, report_to_json(read_report(path))) == []
    ids = [item["id"] for item in (*stored["findings"], *stored.get("changes", ()))]
    assert [item.id for item in read_saved(path)] == ids != []
    assert cli("report", path, *(f"--{name}=out.{name}" for name in RENDERERS)).status == 1
    assert lost(stored["findings"], stored_json(Path("out.json"))["findings"]) == []
    assert ids[0] in Path("out.html").read_text()


@pytest.mark.parametrize("path", sorted(STORED.parent.glob("*/goldens/*.toml")), ids=lambda path: path.name)
def test_a_golden_opens_whole(path):
    assert lost(tomllib.loads(path.read_text()), whole(read_golden(path))) == []


@pytest.mark.parametrize(
    "path", sorted(STORED.parent.glob("*/known.toml")), ids=lambda path: path.parent.name
)
def test_a_known_list_opens_whole(path):
    assert lost(tomllib.loads(path.read_text()), whole(read_known(path))) == []


def test_a_hardware_record_opens_whole():
    path = STORED.parent / "format-2" / "hardware.jsonl"
    assert (
        lost(list(map(json.loads, path.read_text().splitlines())), whole(tuple(read_hardware_rows(path))))
        == []
    )


@pytest.mark.parametrize(("release", "suite"), [("0.1.0", "kernels"), ("format-2", "scheduler")])
def test_a_campaign_folder_opens_whole(release, suite):
    campaign = Campaign(STORED.parent / release / "campaign")
    report, positions = campaign.state()
    state = report_to_json(report) | {"positions": to_plain(positions)}
    assert lost(stored_json(campaign.folder / "campaign.json"), state) == []
    corpus = stored_json(campaign.folder / "corpus" / f"{suite}.json")
    assert to_plain(campaign.corpus(suite)) == corpus["entries"] != []
    sightings = [stored_json(path)["case"] for path in sorted(campaign.folder.glob("sightings/*/*"))]
    assert to_plain(campaign.sightings(suite)) == sightings
    saved = {path.stem for path in campaign.folder.glob("findings/*")}
    assert {finding.id for finding in campaign.report().findings} == saved != set()


def test_a_stored_id_still_names_its_defect(pinned):
    (finding,) = read_findings(STORED / "finding.json")
    report = run_replay(pinned, [finding], [read_golden(STORED / "goldens" / "changed.toml")])
    assert ([golden.status for golden in report.goldens], report.remarks) == (["holds"], [])
    assert [item.id.rpartition("-")[0] for item in report.findings] == [finding.id]
    (violation,) = pinned.judge("config", finding.case)
    matcher = Matcher(pinned, "config", read_known(STORED / "known.toml").finding)
    assert matcher.excuse(finding.case, violation).id == finding.id


def test_a_campaign_resumes(pinned_target, tmp_path):
    folder = shutil.copytree(STORED / "campaign", tmp_path / "campaign")
    stored = stored_json(folder / "campaign.json")
    earlier = stored["counts"]["cases"]
    # On another release than its own, its counts would rightly start again.
    (folder / "campaign.json").write_text(json.dumps(stored | {"target": pinned_target.to_json()}))
    session = Session(pinned_target, SuiteOptions(kernel="unified"), jobs=1)
    with session, Campaign(folder).locked() as campaign:
        report = run_fuzz(session, "kernels", budget=0.1, seed=1, campaign=campaign)
    ids = [finding.id for finding in report.findings]
    assert ids[0] == "mismatch-a502-6e8e12b2"
    assert len(ids) > 1, "its sightings were not shrunk"
    assert report.suites["kernels"].cases > earlier
    assert not campaign.sightings("kernels")
