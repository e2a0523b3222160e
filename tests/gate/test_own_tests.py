"""The `tests` suite: which of a tree's tests run, and what their failures mean."""

import json
import shutil
import subprocess
import sys

import pytest

from vllm_harness.records.testing import PytestResult
from vllm_harness.source.edited_tests import EditedTests, edited_tests
from vllm_harness.strategies.tree_cases import TreeTest
from vllm_harness.suites.tests.made_up_hub import write_made_up_hub
from vllm_harness.suites.tests.oracles import meaning_of

from ..commands.conftest import Repository

FILE = "tests/test_it.py"
TEST = """
SIZES = [1, 2]

@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kind", ["a", "b"])
def test_it(size, kind):
    result = f(size)
    assert result
    assert result.size == 2
"""


@pytest.mark.parametrize(
    ("find", "replace", "lists"),
    [
        ("f(size)", "f(size)  # a comment", []),
        ("    assert result\n", "", ["edited", "dropped"]),
        ("[1, 2]", "[1]", ["edited", "dropped"]),
        ('["a", "b"]', '["a"]', ["edited", "dropped"]),
        ("def test_it", "@pytest.mark.skip\ndef test_it", ["edited", "dropped"]),
        ("[1, 2]", "[1, 2, 3]", ["edited"]),
        ("== 2", "== 3", ["edited", "rewritten"]),
        ("test_it", "helper", ["dropped"]),
        ("test_it", "test_other", ["added", "dropped"]),
    ],
)
def test_what_a_change_does_to_a_test(find, replace, lists):
    edited = edited_tests({FILE: TEST.encode()}, {FILE: TEST.replace(find, replace).encode()})
    assert [name for name, tests in vars(edited).items() if tests and name != "hints"] == lists


def test_a_test_that_only_moves_is_not_edited():
    other = "tests/test_other.py"
    assert edited_tests({FILE: TEST.encode(), other: b""}, {FILE: b"", other: TEST.encode()}) == EditedTests()


@pytest.mark.parametrize(
    ("on_head", "on_base", "meaning"),
    [
        (("failed", 0), ("passed", 1), "broken"),
        (("failed", 0), ("failed", 1), "old"),
        (("failed", 0), ("unsupported", 1), "old"),
        (("hung", 0), ("passed", 1), "broken"),
        (("hung", 0), ("passed", 60), "unknown"),
        (("died", 0), ("died", 1), "unknown"),
    ],
)
def test_what_a_failure_means(on_head, on_base, meaning):
    head, base = (
        PytestResult(f"{FILE}::test_it", outcome, seconds=seconds) for outcome, seconds in (on_head, on_base)
    )
    assert meaning_of(TreeTest(head.test), head, [base], EditedTests()) == meaning


@pytest.mark.parametrize(
    ("edited", "on_base", "meaning"),
    [
        (EditedTests(), ["passed"], "changed"),
        (EditedTests(), ["failed"], "unknown"),
        (EditedTests(edited=[f"{FILE}::test_it"]), ["passed"], "unknown"),
        (EditedTests(added=[f"{FILE}::test_it"]), [], "unknown"),
    ],
)
def test_a_failure_with_a_made_up_model_is_never_a_finding(edited, on_base, meaning):
    head = PytestResult(f"{FILE}::test_it", "failed", made_up="some/model")
    base = [PytestResult(head.test, outcome) for outcome in on_base]
    assert meaning_of(TreeTest(head.test), head, base, edited) == meaning


def test_a_model_that_the_user_has_is_not_made_up(tmp_path):
    (own := tmp_path / "theirs/models--some--model/snapshots/1").mkdir(parents=True)
    (own / "config.json").write_text("{}")
    write_made_up_hub(tmp_path / "hub", tmp_path / "theirs", [b"'some/model', 'other/Qwen-1B'"], [])
    assert (tmp_path / "hub/models--some--model/snapshots/1/config.json").read_text() == "{}"
    (made_up,) = (tmp_path / "hub/models--other--Qwen-1B/snapshots").glob("*/config.json")
    assert json.loads(made_up.read_text())["model_type"] == "qwen3"


MODULE = """
def blocks(length):
    return (length + 15) // 16

def helper():
    return 1

def untested():
    return 2
"""
TESTS = """
import socket, pytest, torch
from vllm import sizes

@pytest.mark.parametrize("length", [16, 17])
def test_untouched(length):
    open("left-behind", "w").close()
    assert torch.ones(1, device="cuda").item() * sizes.blocks(length) * 16 >= length

def test_deleted():
    assert sizes.blocks(1) == 1

def test_of_what_is_gone():
    assert sizes.helper()

def test_rewritten():
    assert sizes.blocks(31) == 2

def test_fails_on_both():
    assert sizes.blocks(16) == 7

def test_needs_a_package():
    import no_such_package

@pytest.mark.skipif(torch.cuda.get_device_capability()[0] < 10, reason="Requires Blackwell")
def test_on_blackwell():
    assert sizes.blocks(2) == 1

def test_is_offline():
    assert socket.getaddrinfo.__name__ == "guarded"
"""

# These are slow, and would use up the time of the file above.
HUB_TESTS = """
from vllm import sizes

def test_with_a_tokenizer():
    from transformers import AutoTokenizer
    tokenizer = AutoTokenizer.from_pretrained("no-one/no-model")
    tokens = tokenizer.encode("<tool_call>\\u00e9", add_special_tokens=False)
    assert (tokenizer.decode(tokens), len(tokens), sizes.blocks(3)) == ("<tool_call>\\u00e9", 3, 1)

def test_with_weights():
    from vllm import LLM
    LLM("no-one/no-model")
"""


def test_on_real_vllm(pinned_target, tmp_path):
    root = tmp_path / "checkout"
    shutil.copytree(
        pinned_target.package, root / "vllm", ignore=shutil.ignore_patterns("*.so", "__pycache__", "*-rs")
    )
    (root / "tests").mkdir()
    for name, text in {
        "vllm/sizes.py": MODULE,
        "tests/test_sizes.py": TESTS,
        "tests/test_sizes_with_the_hub.py": HUB_TESTS,
        "tests/test_far.py": "def test_far(): 1 / 0",
    }.items():
        (root / name).write_text(text)
    repository = Repository(root)
    base = repository.commit("base", "def helper", file="vllm/sizes.py")
    module = (
        MODULE.replace("(length + 15)", "length")
        .replace("def helper", "def other")
        .replace("return 2", "return 3")
    )
    tests = (
        TESTS.replace("def test_deleted", "def gone")
        .replace("def test_of_what", "def of_what")
        .replace("== 2", "== 1")
    )
    (root / "vllm/sizes.py").write_text(module)
    (root / "tests/test_sizes.py").write_text(f"{tests}\ndef test_new():\n    assert sizes.blocks(16) == 5\n")
    words = [
        "check",
        "--vllm",
        root,
        "--since",
        base,
        "--base",
        pinned_target.name,
        "--only",
        "tests",
        "--json",
        "out",
    ]
    run = subprocess.run(
        [sys.executable, "-P", "-m", "vllm_harness.cli", *words], cwd=tmp_path, capture_output=True, text=True
    )
    report = json.loads((tmp_path / "out").read_text())

    def names(items):
        return {item["case"]["test"].partition("::")[2]: item["case"].get("of_base", False) for item in items}

    assert (run.returncode, report["problems"]) == (1, []), run.stderr
    assert names(report["findings"]) == {
        "test_untouched[17]": False,
        "test_deleted": True,
        "test_new": False,
        "test_on_blackwell": False,
    }
    assert {finding["kind"] for finding in report["findings"]} == {"test-failure"}
    assert names(report["changes"]) == {
        "test_of_what_is_gone": True,
        "test_rewritten": True,
        "test_with_a_tokenizer": False,
    }
    assert "1 fail on the base too" in run.stdout
    lacks = " ".join(report["suites"]["tests"]["unsupported"])
    assert "no_such_package" in lacks
    assert "fails with a made-up one" in lacks
    assert report["changed"] == [{"file": "vllm/sizes.py", "lines": [3, 5, 6, 9], "not_run": [5, 6, 9]}]
    assert {(item["file"], item["line"]) for item in report["locations"]} == {("vllm/sizes.py", 3)}
    assert not list(root.rglob("left-behind"))
