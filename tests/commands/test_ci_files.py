"""The CI files cannot be run here, so each of their commands is at least parsed."""

import re
import shlex
from pathlib import Path

import click
import pytest
import yaml

from vllm_harness.cli.main import cli

ROOT = Path(__file__).parents[2]
FILES = [*ROOT.glob(".github/workflows/*.yml"), *ROOT.glob("examples/ci/*.yml")]


def scripts(node):
    if isinstance(node, dict):
        yield from (node[key] for key in ("run", "command") if key in node)
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from scripts(child)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_each_command_parses(path):
    text = re.sub(r"\$?\{\{.*?\}\}", "config", "\n".join(scripts(yaml.safe_load(path.read_text()))))
    commands = re.findall(r"(?m)^vllm-harness (.*?)(?: \|\|.*)?$", text)
    assert commands
    for name, *words in map(shlex.split, commands):
        cli.get_command(click.Context(cli), name).make_context(name, words)
