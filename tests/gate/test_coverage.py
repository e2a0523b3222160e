"""What `check --since` says of the changed statements, in each format."""

import json
from pathlib import Path

import pytest

from ..spine.toy.suite import ToySuite, case

HOG = '        hoard = b"x" * (200 << 20)\n'
SLEEP = '    time.sleep(options.get("seconds", 0))\n'


def test_each_format_has_the_share_and_the_rest_by_line(gate, checkout, cli):
    checkout.edit(SLEEP, f"{SLEEP}    noted = 1\n")
    checkout.edit(HOG, f"{HOG}        unseen = 1\n")
    formats = ("markdown", "html", "sarif", "annotations", "junit")
    run = gate(*(word for name in formats for word in (f"--{name}", name)), "--require-coverage", "50")
    ran, unseen = checkout.line_of("noted"), checkout.line_of("unseen")
    assert run.status == 0
    assert run.report["changed"] == [{"file": "vllm/engine.py", "lines": [ran, unseen], "not_run": [unseen]}]
    for text in (run.out, *(Path(name).read_text() for name in ("markdown", "html", "junit"))):
        assert "ran 1 of 2 changed statements" in text
        assert f"vllm/engine.py:{unseen}" in text
    assert f"::warning file=vllm/engine.py,line={unseen}," in Path("annotations").read_text()
    (result,) = json.loads(Path("sarif").read_text())["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"]["region"]["startLine"] == unseen

    short = gate("--require-coverage", "51%")
    assert short.status == 1
    assert short.headline.startswith("Failed: ran 1 of 2 changed statements; 51% must run")
    other = run.report | {
        "changed": [{"file": "vllm/engine.py", "lines": [ran, unseen], "not_run": [ran]}],
        "seed": 1,
    }
    Path("a.json").write_text(json.dumps(run.report))
    Path("b.json").write_text(json.dumps(other))
    assert "ran 2 of 2" in cli("report", "a.json", "b.json").out


def test_a_change_that_never_ran_is_not_called_a_pass(gate, harness, checkout):
    checkout.edit("def misbehave", "def never_called():\n    return 1\n\n\ndef misbehave")
    run = gate()
    assert run.status == 0
    assert run.headline.startswith("The change was not tested: ran 0 of 2 changed statements")
    assert gate("--require-coverage", "1").status == 1
    compared = harness("diff", checkout.base, checkout.path, "--only", "kernels", "--require-coverage", "1")
    assert compared.status == 1
    assert compared.headline.startswith("Failed: the change was not tested")


def test_lines_count_in_a_fork_and_in_a_case_that_dies(gate, checkout, monkeypatch):
    monkeypatch.setattr(ToySuite, "fixed", [case(size=3), case(do="exit")])
    checkout.edit(SLEEP, f"{SLEEP}    if not os.fork():\n        os._exit(0)\n    os.wait()\n")
    checkout.edit("os._exit(3)", "os._exit(1 + 2)")
    (changed,) = gate().report["changed"]
    assert (len(changed["lines"]), changed["not_run"]) == (4, [])


def test_cuda_sources_are_named_as_not_tested(gate, checkout):
    (checkout.path / "csrc").mkdir()
    for name in ("same.cu", "edited.cu"):
        (checkout.path / "csrc" / name).write_text("int x;")
    checkout.base = checkout.commit("kernels")
    checkout.edit("x", "y", "csrc/edited.cu")
    run = gate("--require-coverage", "1")
    assert (run.status, [item["file"] for item in run.report["not_tested"]]) == (1, ["csrc/edited.cu"])
    assert "csrc/edited.cu  not tested" in run.out


def test_a_finding_lands_on_the_changed_line_and_its_text_stays_text(gate, checkout):
    checkout.edit("misbehave(options.get", "options['100%\\n::error::']\n    misbehave(options.get")
    run = gate("--annotations", "annotations", "--sarif", "sarif")
    line = checkout.line_of("::error::")
    first, last = Path("annotations").read_text().splitlines()
    assert first.startswith(f"::error file=vllm/engine.py,line={line},") and "100%25" in first
    assert last.startswith("::notice title=vllm-harness::Failed: 1 new finding")
    (result,) = json.loads(Path("sarif").read_text())["runs"][0]["results"]
    assert run.report["findings"][0]["id"] in result["message"]["text"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--require-coverage", "80"], "needs --since"),
        (["--budget", "2m"], "needs --since"),
        (["--since", "x", "--require-coverage", "101"], "from 0 to 100"),
        (["--since", "x", "--require-coverage", "nan"], "from 0 to 100"),
        (["--keep-warm", "soon"], "not a length of time"),
    ],
)
def test_a_bad_option_is_named(on_toy, arguments, message):
    assert message in on_toy("check", *arguments).failure
