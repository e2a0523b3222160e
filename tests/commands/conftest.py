"""The toy target, as a git repository whose commits can be made to order."""

import subprocess
from pathlib import Path

import pytest

from ..spine.toy.fixtures import *  # noqa: F403
from ..spine.toy.fixtures import make_tree


class Repository:
    def __init__(self, path: Path):
        self.path = path
        self.git("init", "--quiet", "--initial-branch", "main")

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
        return subprocess.check_output(["git", "-C", self.path, *identity, *arguments], text=True).strip()

    def commit(self, subject, find="import os\n", replace=None, file="vllm/engine.py"):
        """Gives the commit as a target. With no edit, it only moves the lines of the file."""
        text = (self.path / file).read_text()
        assert find in text
        (self.path / file).write_text(text.replace(find, f"\n{find}" if replace is None else replace))
        self.git("add", "--all")
        self.git("commit", "--quiet", "--message", subject)
        return f"{self.path}@{self.git('rev-parse', 'HEAD')}"


@pytest.fixture
def repository(tmp_path):
    return Repository(make_tree(tmp_path / "checkout"))


@pytest.fixture
def on_toy(cli, toy):
    """Runs a command whose source trees stand on the toy's environment."""
    return lambda *arguments: cli(*arguments, "--base", toy.name, "--jobs", 1)
