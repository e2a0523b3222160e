"""The interpreter and the compiled executor give the same results, and see the same faults."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("executors"), Path(__file__).with_name("run_on_executor.py")
    for name in ("interpreter", "compiled"):
        subprocess.run([sys.executable, "-P", script, name, name], cwd=folder, check=True)
    return [torch.load(folder / name) for name in ("interpreter", "compiled")]


def test_their_results_agree(both):
    (interpreted, _), (compiled, _) = both
    assert len(interpreted) == len(compiled) == 17
    for name, result in interpreted.items():
        allowed = 1e-5 if "dot" in name or "softmax" in name else 0  # they may sum in another order
        assert result.any() and (result - compiled[name]).abs().max() <= allowed, name


def test_both_see_a_stray_access(both):
    (_, [interpreted]), (_, [compiled]) = both
    assert interpreted.keys() == compiled.keys()
    assert all(interpreted[key] == compiled[key] for key in ("kind", "access", "line"))
