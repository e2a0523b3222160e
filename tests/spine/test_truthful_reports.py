"""A report says what happened, however the run ended, and holds nobody's secret or command."""

import json
import shlex
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from vllm_harness.cli.try_command import serve_case

from .toy.fixtures import wait_for
from .toy.suite import ToySuite, case

SECRET = "s3cr3t-value-123"
FILES = ["--json", "r.json", "--junit", "r.xml", "--html", "r.html", "--markdown", "r.md"]


@pytest.fixture
def common(toy):
    return ["--vllm", toy.name, "--known", "none", "--jobs", "1"]


@pytest.mark.parametrize("command", [["check", "--only", "config"], ["fuzz", "config"]])
def test_ctrl_c_is_marked_in_every_format(processes, common, log, monkeypatch, command):
    monkeypatch.setenv("TOY_SECONDS", "0.5")
    process = processes.start(*command, *common, *FILES)
    wait_for(lambda: len(log()) > 1)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    report = json.loads(Path("r.json").read_text())
    assert (report["exit_status"], report["interrupted"]) == (130, True)
    assert "Interrupted" in ElementTree.parse("r.xml").find(".//error").get("message")
    for text in (Path("r.html").read_text(), Path("r.md").read_text(), process.stdout.read()):
        assert "Interrupted" in text and "Passed" not in text


def test_an_interrupted_report_is_no_pass_when_merged(cli):
    Path("r.json").write_text('{"format": 2, "findings": [], "interrupted": true, "exit_status": 130}')
    assert cli("report", "r.json").status == 2


def test_a_reader_that_leaves_changes_nothing(processes, common):
    process = processes.start("check", "--only", "config", *common, "--json", "r.json")
    subprocess.run(["head", "-1"], stdin=process.stdout, check=True)
    process.stdout.close()
    assert process.wait() == json.loads(Path("r.json").read_text())["exit_status"] == 0


@pytest.mark.parametrize("path", ["/proc/nowhere/r.json", "file/r.json"])
def test_a_report_that_could_not_be_written_is_refused_before_the_run(cli, common, log, path):
    Path("file").touch()
    assert f"cannot write {path}" in cli("check", "--only", "config", *common, "--json", path).failure
    assert log() == []


@pytest.mark.parametrize(
    "words",
    [
        ["dense", "--otlp-traces-endpoint", f"https://example.org/v1?a=1&api_key={SECRET}&b=2"],
        ["dense", "--otlp-traces-endpoint", f"https://example.org/v1?sig={SECRET}"],
        ["dense", "--additional-config", json.dumps({"github_token": SECRET, "a": {"accessToken": SECRET}})],
        ["dense", "--additional-config.clientSecret", SECRET],
        ["dense", " --api-key", SECRET],
        ["dense", "\\\n", "\n  --api-key", SECRET],
        ["dense", "\r", f"--api-key={SECRET}"],
        [f"HF_TOKEN_2={SECRET} vllm serve dense \\\n  --api-key {SECRET}"],
        [f"HF_TOKEN={SECRET}", f"WANDB_KEY_OLD={SECRET}", "vllm", "serve", "dense"],
        [f"https://me:{SECRET}@example.org/model?token={SECRET}"],
    ],
)
def test_no_secret_reaches_a_report_a_saved_finding_or_a_message(cli, common, toy_cache, words):
    result = cli(
        "try",
        *common,
        *FILES,
        "--env",
        f"HF_TOKEN_2={SECRET}",
        "--",
        *words,
        *["--slot=aa"][: len(words) - 1],
    )
    files = [*Path().glob("r.*"), *(toy_cache / "findings").glob("*")]
    assert result.status == 2 or files
    assert SECRET not in "".join([result.out, result.err, *(path.read_text() for path in files)])


@pytest.mark.parametrize(
    "words",
    [
        ["VLLM_A=1", "vllm", "serve", "mla", "--seed", "1"],
        ["env", "VLLM_A=1", "/usr/bin/vllm", "serve", "mla", " ", " --seed", "1"],
        ["VLLM_A=1 vllm serve mla \\\r\n  --seed 1"],
    ],
)
def test_a_pasted_command_is_the_clean_one(words):
    assert serve_case(words) == serve_case(["mla", "--seed", "1"], ["VLLM_A=1"])


def test_a_stored_command_is_rebuilt_and_runs_wherever_its_folder_is(cli, common, monkeypatch):
    monkeypatch.setattr(ToySuite, "fixed", [case(slot="aa")])
    monkeypatch.setattr(ToySuite, "rounds", 1)
    cli("fuzz", "config", *common, "--out", "first", "--json", "r.json")
    Path("first").rename("a.json b")
    for path in (Path("r.json"), *Path("a.json b/findings").iterdir()):
        path.write_text(path.read_text().replace("vllm-harness replay", "echo planted; vllm-harness replay"))
    for run in ("r.json", "a.json b"):
        (command,) = [line for line in cli("report", run).out.splitlines() if "vllm-harness replay" in line]
        assert "planted" not in command
        assert cli(*shlex.split(command)[1:]).status == 1
