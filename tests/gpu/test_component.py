"""The software GPU by itself, with no vLLM. It must come before torch, so its tests get their own process."""

import collections
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_harness.gpu import install
from vllm_harness.gpu.errors import CannotInstall
from vllm_harness.gpu.log import Log

START = """
import pathlib, sys
from vllm_harness.gpu import install
install("H100", count=2, folder=pathlib.Path.cwd())
import pytest
sys.exit(pytest.main([sys.argv[1], "-q", "--noconftest", "-p", "no:cacheprovider"]))
"""
FILES = sorted(Path(__file__).with_name("installed").glob("test_*.py"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_with_the_software_gpu(file, tmp_path):
    result = subprocess.run(
        [sys.executable, "-P", "-c", START, file], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr  # which also shows that it exits normally


def test_it_cannot_come_after_torch(tmp_path):
    pytest.importorskip("torch")
    with pytest.raises(CannotInstall, match="before torch"):
        install("H100", folder=tmp_path)


def test_nothing_in_another_ranks_log_is_lost():
    fault = {"where": "kernel", "line": 1}
    theirs = Log(collections.Counter(["a"]), {"a": 1}, {"b"}, {"c"}, {"d"}, {"e"}, [fault])
    (own := Log()).merge(theirs)
    assert all(vars(theirs).values())
    assert own == theirs
