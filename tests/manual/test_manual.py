"""The manual's commands parse, its snippets run, its files can be read and its links lead somewhere."""

import re
import shlex
import textwrap
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import click
import pytest
from markdown_it import MarkdownIt

from vllm_harness.cli.main import cli
from vllm_harness.files.acknowledged import read_acknowledged
from vllm_harness.files.known import read_known
from vllm_harness.files.settings import read_settings
from vllm_harness.strategies import KernelCase
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.plain import from_plain
from vllm_harness.suites.golden.format import Proof, read_golden

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = cli.list_commands(click.Context(cli))
ON_THE_TOY = f"""
import runpy
from vllm_harness.runner import session
session.suite_class = runpy.run_path({str(ROOT / "tests/spine/toy/suite.py")!r})["suite_class"]
"""

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def snippets(page, *languages):
    blocks = (token for token in tokens(page) if token.type in ("fence", "code_block"))
    return [textwrap.dedent(token.content) for token in blocks if token.info in languages]


def lines_to_type(page):
    text = "".join(snippets(page, "", "sh")).replace("\\\n", " ")
    return [*text.splitlines(), *(token.content for token in tokens(page) if token.type == "code_inline")]


def parse(line):
    """A whole command must parse. A synopsis, or a mention such as `check --since`, must name real flags."""
    whole = re.search(r"(?:^|[ /])vllm-harness (?=[a-z])(.*?)(?: [|&>]|$)", line)
    if not whole and not re.match(rf"({'|'.join(COMMANDS)}) .*--[a-z]", line):
        return
    words = shlex.split(whole[1] if whole else line, comments=True)
    command = cli
    while isinstance(command, click.Group) and words:
        name, *words = words
        command = command.get_command(click.Context(command), name)
        assert command, f"no command {name}: {line}"
    ours = " ".join(words[: words.index("--")] if "--" in words else words)
    if whole and words and not re.search(r"\[|\.\.\.", ours):
        command.make_context(name, words)
    else:
        flags = {flag for option in command.params for flag in option.opts}
        assert set(re.findall(r"--[a-z][a-z-]*", ours)) <= flags, line


@each_page
def test_commands_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in lines_to_type(page):
        parse(line)


@pytest.mark.parametrize(
    "line",
    ["vllm-harness chek", "vllm-harness fuzz --budget 5m", "cache prune --al", "vllm-harness try --gpus 0"],
)
def test_a_wrong_command_is_seen(line):
    with pytest.raises((AssertionError, click.UsageError)):
        parse(line)


OF_VLLM = (
    "tests/conftest.py",
    "tests/kernels/attention/",
    "tests/kernels/core/",
    "tests/config/test_video_pruning.py",
)


@each_page
def test_named_sessions_and_files_exist(page):
    text = "\n".join(lines_to_type(page))
    sessions = re.findall(r"@nox\.session.*\ndef (\w+)", (ROOT / "noxfile.py").read_text())
    assert set(re.findall(r"nox -s (\w+)", text)) <= set(sessions)
    files = re.findall(r"(?<![\w/])(?:benchmarks|examples|scripts|tests)/[\w/]+\.py", text)
    assert [file for file in files if not ((ROOT / file).exists() or file.startswith(OF_VLLM))] == []


def anchors(page):
    parsed = tokens(page)
    titles = (parsed[at + 1].content for at, token in enumerate(parsed) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    links = [urlsplit(token.attrs["href"]) for token in tokens(page) if token.type == "link_open"]
    for link in (link for link in links if not link.scheme):
        path = page.parent / link.path if link.path else page
        assert path.exists(), link.geturl()
        assert not link.fragment or link.fragment in anchors(path), link.geturl()


@each_page
def test_toml_is_read_as_what_it_shows(page, tmp_path):
    readers = {
        "finding": read_known,
        "unsupported": read_known,
        "change": lambda path: read_acknowledged([path]),
        "summary": read_golden,
        "tool": lambda path: read_settings(path.parent),
    }
    parts = {"case": Case, "proof": Proof}
    for text in snippets(page, "toml"):
        (path := tmp_path / "pyproject.toml").write_text(text)
        key, value = next(item for item in tomllib.loads(text).items() if item[0] != "format")
        assert readers[key](path) if key in readers else from_plain(parts[key], value), text


def python_of(name):
    return snippets(ROOT / "docs" / name, "python")


@each_page
def test_python_compiles(page):
    for text in snippets(page, "python"):
        compile(text, page.name, "exec")


@pytest.mark.vllm
def test_the_api_page_runs(capsys):
    for text in python_of("api.md"):
        exec(text, {})
    assert capsys.readouterr().out.split() == ["accepted", "config", "[]"]


def test_the_requests_page_runs():
    (text,) = python_of("requests.md")
    exec(text, names := {})
    assert len(names["case"].requests) == 1


def test_the_kernels_page_declares_a_kernel_whose_test_can_fail():
    (text,) = python_of("kernels.md")
    exec(text, names := {"__name__": "mine", "launch": lambda output, *_: output.zero_()})
    with pytest.raises(AssertionError, match="where the reference has"):
        names["test_mine"].hypothesis.inner_test(KernelCase("mine:mine"))


def test_the_pytest_page_runs(toy, pytester):
    (text,) = python_of("pytest.md")
    pytester.makeconftest(ON_THE_TOY)
    pytester.makepyfile(test_page=text)
    pytester.runpytest_subprocess(f"--vllm={toy.name}").assert_outcomes(passed=text.count("def test_"))
