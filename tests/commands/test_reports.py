"""Each format, on a report whose every text is hostile."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from vllm_harness.files.reports import read_report
from vllm_harness.records.change import Change, Side
from vllm_harness.records.finding import Finding
from vllm_harness.records.report import GoldenResult, Report, SuiteResult
from vllm_harness.reports.formats import RENDERERS
from vllm_harness.reports.terminal import print_lines, report_lines
from vllm_harness.strategies.engine.case import EngineCase

SCRIPT = "<script>document.title='ran'</script>"
HOSTILE = (
    f"\"'></pre></details>]]>{SCRIPT}<img src=x>\n```\n# h [a](http://x) @you ` | \x1b[31m[red]\x00\ud800"
)


def finding(number=0, text=HOSTILE, known=False):
    case = EngineCase(options={"served-model-name": text})
    return Finding(f"crash-0000-{number:08}", "crash", "config", text, text, known, case, text, text)


@pytest.fixture
def report():
    side = Side("refused", "config", HOSTILE, HOSTILE, HOSTILE)
    values = Side("accepted", "config", facts={"settings": {HOSTILE: HOSTILE}})
    changes = [
        Change(
            f"{kind}-{number:010}", kind, "config", HOSTILE, finding().case, values, side, HOSTILE, reason
        ).to_json()
        for number, (kind, reason) in enumerate([("newly-refused", ""), ("stage", HOSTILE), ("wording", "")])
    ]
    guards = [
        {"file": HOSTILE, "line": line, "function": HOSTILE, "message": HOSTILE, "fired": line == 1}
        for line in (1, 2, 3)
    ]
    matrix = [{"gpu": "A100", "backend": HOSTILE, "cache_dtype": "fp8", "verdicts": {"refused": 7}}]
    config = {"lines": [HOSTILE], "guards": guards, "matrix": matrix}
    kernels = {"cases_by_kernel": {HOSTILE: 5}, "nearest_miss_by_kernel": {HOSTILE: 0.42}}
    return Report(
        "diff",
        {"description": HOSTILE},
        suites={
            "config": SuiteResult({"accepted": 3, "unsupported": 1}, {HOSTILE: 1}, config),
            "kernels": SuiteResult({"accepted": 5}, {}, kernels),
        },
        findings=[finding(), finding(1, known=True)],
        goldens=[GoldenResult(HOSTILE, "not applicable", (HOSTILE,))],
        fixed=[HOSTILE],
        remarks=[HOSTILE],
        problems=[HOSTILE],
        extra={"base": {"description": HOSTILE}, "changes": changes[:2], "set_apart": changes[2:]},
    )


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    return found


def test_the_page_in_a_browser(report, tmp_path):
    (tmp_path / "page.html").write_text(RENDERERS["html"](report))
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        f"--user-data-dir={tmp_path / 'profile'}",
        *offline,
    ]
    command = [browser(), *options, "--dump-dom", (tmp_path / "page.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout)
    assert not page.tags & {"script", "img", "link", "iframe", "a"}
    assert page.attributes <= {
        "lang",
        "charset",
        "name",
        "content",
        "http-equiv",
        "id",
        "class",
        "scope",
        "style",
    }
    for words in (
        SCRIPT,
        "New findings (1)",
        "Newly refused (1)",
        "vllm serve",
        "7 refused",
        "1 of 3",
        "42%",
    ):
        assert words in page.text


def test_markdown_keeps_foreign_text_in_code(report):
    markup = MarkdownIt("commonmark").enable("table").render(RENDERERS["markdown"](report))
    assert Page(markup).tags <= {
        "h2",
        "h3",
        "h4",
        "p",
        "ul",
        "li",
        "pre",
        "code",
        "strong",
        "details",
        "summary",
    }
    assert SCRIPT in Page(markup).text
    assert "@you" not in re.sub(r"(?s)<code.*?</code>", "", markup)


def test_markdown_fits_a_comment_and_says_what_it_left_out(report):
    report.findings = [finding(number, "x" * 900) for number in range(100)]
    text = RENDERERS["markdown"](report)
    assert len(text) < 65_536
    assert "Left out for length" in text


def test_junit_counts_agree_and_nothing_skipped_passes(report):
    root = ElementTree.fromstring(RENDERERS["junit"](report).encode())
    counts = {
        name: len(root.findall(f".//{tag}"))
        for name, tag in [("failures", "failure"), ("errors", "error"), ("skipped", "skipped")]
    }
    stated = {name: sum(int(suite.get(name)) for suite in root) for name in counts}
    assert counts == stated == {"failures": 2, "errors": 1, "skipped": 5}
    assert set(root.attrib) == {"name", "tests", "failures", "errors"}  # all that Jenkins's schema allows
    assert SCRIPT in root.find(".//failure").text


def test_junit_fails_for_a_refused_try():
    refused = Report("try", {"description": "x"}, failed=True, extra={"message": "no"})
    assert ElementTree.fromstring(RENDERERS["junit"](refused)).find(".//failure").get("message") == "no"


def test_the_terminal_gets_no_control_characters(report, capsys):
    print_lines(report_lines(report))
    shown = capsys.readouterr().out
    assert "[red]" in shown
    assert not re.search("[\x00\x1b]", shown)


@pytest.mark.parametrize("name", RENDERERS)
def test_a_report_that_is_read_back_renders_the_same(report, tmp_path, name):
    (path := tmp_path / "report.json").write_text(RENDERERS["json"](report))
    read = read_report(path)
    report.findings = [
        replace(old, replay=new.replay) for old, new in zip(report.findings, read.findings, strict=True)
    ]
    for key in ("changes", "set_apart"):
        for old, new in zip(report.extra[key], read.extra[key], strict=True):
            old["replay"] = new["replay"]
    again, first = RENDERERS[name](read), RENDERERS[name](report)
    assert json.loads(again) == json.loads(first) if name == "json" else again == first


@pytest.mark.parametrize("name", ["markdown", "html", "junit", "json"])
def test_every_format_gives_the_reason_of_a_refused_try(name):
    extra = {"verdict": "refused", "stage": "config", "message": "heads must divide"}
    assert "heads must divide" in RENDERERS[name](
        Report("try", {"description": "x"}, failed=True, extra=extra)
    )


@pytest.mark.parametrize("name", [*RENDERERS, "terminal"])
def test_every_format_leads_with_the_worst(name):
    severities = ["rough-edge", "outage", "wrong-output"]
    findings = [replace(finding(n, f"the-{word}-one"), severity=word) for n, word in enumerate(severities)]
    report = Report("check", {"description": "x"}, findings=findings)
    text = (
        "\n".join(line for line, _ in report_lines(report)) if name == "terminal" else RENDERERS[name](report)
    )
    assert sorted(severities, key=lambda word: text.index(f"the-{word}-one")) == severities[::-1]


def test_a_character_that_the_locale_lacks_is_spelled_out(tmp_path):
    (path := tmp_path / "report.json").write_text(RENDERERS["json"](Report("check", {"description": "Zoë"})))
    command = [sys.executable, "-m", "vllm_harness.cli", "report", str(path)]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, rb"Target: Zo\xeb")


def test_a_pass_fits_one_screen_and_verbose_lists_the_rest():
    known = [
        Finding(f"crash-0000-{number:08}", "crash", "config", "", "", True, EngineCase(), reason="It breaks.")
        for number in range(100)
    ]
    suite = SuiteResult({"accepted": 5, "unsupported": 2}, {"no reference": 2}, {"lines": ["a note"] * 50})
    report = Report("check", {"description": "vLLM"}, {"config": suite}, known)
    brief, whole = ("\n".join(text for text, _ in report_lines(report, verbose=own)) for own in (False, True))
    assert len(brief.splitlines()) < 20
    assert all(
        words in brief for words in ("7 cases", "2 unsupported, no reference", "Outages (100)", "Passed")
    )
    assert (known[0].id in brief, known[0].id in whole, "a note" in whole) == (False, True, True)
