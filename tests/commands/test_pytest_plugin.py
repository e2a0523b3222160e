"""The plugin in a user's repository, whose vLLM is the toy."""

import json
from pathlib import Path

import pytest

TOY = Path(__file__).parents[1] / "spine" / "toy"
CONFTEST = f"""
import runpy
from vllm_harness.runner import session
session.suite_class = runpy.run_path({str(TOY / "suite.py")!r})["suite_class"]
"""
TESTS = """
from hypothesis import given, settings, strategies as st
from vllm_harness.strategies import EngineCase

def case(**options):
    return EngineCase(options=options)

def test_run(vllm_run):
    assert vllm_run(case(size=95)).verdict == "refused"

def test_run_unsupported(vllm_run):
    vllm_run(case(exotic=True))

def test_check_unsupported(vllm_check):
    vllm_check(case(exotic=True, expected=True))

def test_check_lost(vllm_check):
    vllm_check(case(exotic=True))

@settings(deadline=None, database=None, derandomize=True)
@given(size=st.integers(0, 50))
def test_check(vllm_check, size):
    vllm_check(case(size=size, fast=True))
"""
GOLDEN = """
format = 1
summary = "A size."
[[check]]
title = "it"
case = {{ options = {{ size = {} }} }}
expect = {{ verdict = "accepted" }}
"""


@pytest.fixture
def project(pytester, toy, monkeypatch):
    monkeypatch.chdir(pytester.path)
    pytester.makeconftest(CONFTEST)
    pytester.makepyprojecttoml('[tool.vllm-harness]\nknown = "none"')
    return pytester


def test_fixtures_goldens_and_suites_under_xdist(project, toy):
    project.makepyfile(TESTS)
    for name, size in (("small", 5), ("large", 95)):
        project.makefile(".toml", **{f"vllm-goldens/{name}": GOLDEN.format(size)})
    result = project.runpytest_subprocess("-n", "2", "--vllm", toy.name, "--vllm-suites", "config", "-rA")
    result.assert_outcomes(passed=4, failed=3, skipped=1, warnings=1)
    for line in (
        "*crash in vllm/engine.py:start*",
        "*size=8,*",
        "*could not be tested, and nothing expects that: the toy has no such part*",
        "*UnsupportedCaseWarning: the toy has no such part*",
        "PASSED *vllm-harness::config",
        "FAILED vllm-goldens/large.toml::large*",
    ):
        result.stdout.fnmatch_lines([line])


def test_a_bad_target_is_a_message(project):
    project.makepyfile("def test(vllm_session): ...")
    result = project.runpytest_subprocess("--vllm", "nowhere")
    result.stdout.fnmatch_lines(["vllm-harness: the target 'nowhere' is not*"])
    assert "resolve.py" not in result.stdout.str()


def test_it_loads_next_to_nothing_when_unused(pytester):
    pytester.makepyfile("""
        import sys
        def test():
            ours = {name.partition(".")[2] for name in sys.modules if name.startswith("vllm_harness.")}
            assert ours == {"strategies", "strategies.lazy", "pytest_plugin", "pytest_plugin.hooks"}
    """)
    pytester.makefile(".toml", other='[[check]]\ntitle = "a check"')
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_known_finding_excuses_only_a_case_that_needs_what_it_needs(project, toy, cli):
    cli("try", "--vllm", toy.name, "--known=none", "--json=try.json", "--", "dense", "--slot=aa", "--size=4")
    (finding,) = json.loads(Path("try.json").read_text())["findings"]
    entry = f'id = "{finding["id"]}"\nsuite = "config"\nreason = "r"\n'
    project.makepyfile(
        TESTS.partition("def test_run")[0] + "def test(vllm_check): vllm_check(case(slot='aa', size=4))"
    )
    for options, outcome in (("slot = 'aa'", "passed"), ("slot = 'aa', size = 4", "failed")):
        Path("ours.toml").write_text(
            f"format = 2\n[[finding]]\n{entry}case = {{ options = {{ {options} }} }}"
        )
        result = project.runpytest_subprocess("--vllm", toy.name, "--vllm-known", "ours.toml")
        result.assert_outcomes(**{outcome: 1})
