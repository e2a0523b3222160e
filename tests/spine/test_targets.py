"""Environments, source trees and commits as targets; and one clear message for what is none of them."""

import collections
import shutil
import subprocess

import pytest

from vllm_harness.runner.session import Session
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.resolve import resolve_target

from .toy.fixtures import make_environment, make_tree
from .toy.suite import case

MEND = ("None + 1", "1")


def verdict_on(target):
    with Session(target, jobs=1) as session:
        return session.run(case(fast=True, size=8)).verdict


def git(repository, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", repository, *identity, *arguments], text=True).strip()


def test_an_environment_is_named_by_its_folder_or_its_python(toy):
    assert resolve_target(str(toy.python)).package == toy.package
    assert (toy.version, verdict_on(toy)) == ("1.0", "crashed")


def test_a_source_tree_runs_in_place_of_its_base_and_is_not_written_to(toy, tmp_path):
    tree = make_tree(tmp_path / "a tree", mend=MEND)
    before = set(tree.rglob("*"))
    assert verdict_on(resolve_target(str(tree), toy.name)) == "accepted"
    assert set(tree.rglob("*")) == before
    shutil.copy(toy.package / "engine.py", tree / "vllm")
    assert verdict_on(resolve_target(str(tree), toy.name)) == "crashed"


def test_a_tree_borrows_only_what_a_build_makes(toy, tmp_path):
    base = resolve_target(str(make_environment(tmp_path / "base")))
    for name in ("_C.abi3.so", "_version.py", "deleted_in_the_tree.py"):
        (base.package / name).touch()
    overlay = resolve_target(str(make_tree(tmp_path / "tree")), base.name)
    names = sorted(path.name for path in overlay.package.iterdir())
    assert names == ["_C.abi3.so", "__init__.py", "_version.py", "engine.py"]


def test_a_commit_runs_without_being_checked_out(toy, tmp_path, cli):
    repository = make_tree(tmp_path / "me@work", mend=MEND)
    git(repository, "init", "-q")
    git(repository, "add", ".")
    git(repository, "commit", "-qm", "mended")
    shutil.copy(toy.package / "engine.py", repository / "vllm")
    target = resolve_target(f"{repository}@HEAD@{{0}}", toy.name)
    assert (target.commit, verdict_on(target)) == (git(repository, "rev-parse", "HEAD"), "accepted")
    assert resolve_target(*target.arguments()[1::2]) == target
    assert git(repository, "status", "--short") == "M vllm/engine.py"
    assert (
        "has no commit named 'nope'"
        in cli("fuzz", "config", "--known", "none", "--vllm", f"{repository}@nope").err
    )


def test_an_edited_target_leaves_the_original_alone(toy):
    source = (toy.package / "engine.py").read_text()
    assert verdict_on(edited_target(toy, {"vllm/engine.py": source.replace(*MEND)})) == "accepted"
    assert (toy.package / "engine.py").read_text() == source


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: make_environment(path, init=None), "has no vLLM installed"),
        (lambda path: make_environment(path, init="import missing_part"), "No module named 'missing_part'"),
        (lambda path: make_environment(path, init="import ctypes; ctypes.string_at(0)"), "died of SIGSEGV"),
        (lambda path: make_environment(path, init="import os; os._exit(0)"), "exited with status 0"),
        (lambda path: path.mkdir(), "holds no vLLM"),
        (lambda path: path.write_text("a file"), "cannot run"),
        (lambda path: path.symlink_to(shutil.which("true")), "not a working Python"),
        (lambda path: None, "is not a release number"),
    ],
)
def test_a_target_that_cannot_run_gives_one_message(cli, tmp_path, make, words):
    make(tmp_path / "target")
    result = cli("check", "--only", "config", "--known", "none", "--vllm", tmp_path / "target")
    assert words in result.failure


def test_a_full_disk_is_not_blamed_on_the_target(cli, toy, monkeypatch):
    usage = collections.namedtuple("usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(0))
    assert "is full" in cli("check", "--only", "config", "--known", "none", "--vllm", toy.name).failure
