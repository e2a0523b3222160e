"""Defaults from `[tool.vllm-harness]`."""

from pathlib import Path

import pytest

from vllm_harness.files.settings import read_settings

from .toy.suite import ToySuite


def test_settings_are_defaults_that_the_command_line_overrides(cli, toy, monkeypatch):
    monkeypatch.setattr(ToySuite, "rounds", 1)
    Path("pyproject.toml").write_text(
        f'[tool.vllm-harness]\nvllm = "{toy.name}"\nknown = "none"\nseed = 11\n'
    )
    assert "with seed 11\n" in cli("fuzz", "config").err
    assert "with seed 12\n" in cli("fuzz", "config", "--seed", "12").err


def test_paths_are_taken_from_the_folder_of_the_file(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "ours.toml").touch()
    (tmp_path / "pyproject.toml").write_text(
        '[tool.vllm-harness]\nknown = "ours.toml"\nonly = ["golden", "config"]'
    )
    assert read_settings(tmp_path / "inner") == {
        "known": [str(tmp_path / "ours.toml")],
        "only": "golden,config",
    }


def test_a_project_that_does_not_mention_the_harness_is_not_parsed(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[broken")
    assert read_settings(tmp_path) == {}


def test_a_misspelt_table_is_not_passed_over(cli):
    Path("pyproject.toml").write_text("[tool.vllm-hooks]\n[tool.vllm-harnes]\njobs = 1\n")
    assert "[tool.vllm-harnes]; did you mean [tool.vllm-harness]?" in cli("fuzz", "config").failure


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("job = 2", "tool.vllm-harness: unknown key 'job'; did you mean 'jobs'?"),
        ('jobs = "many"', "tool.vllm-harness.jobs: expected a whole number"),
        ("jobs = 0", "tool.vllm-harness: jobs is 0"),
        ('device = "cud"', "did you mean 'cuda'?"),
        ("trust = true", "unknown key 'trust'"),
        ("jobs = ", "line 2"),
    ],
)
def test_a_wrong_setting_is_named_with_its_file(cli, line, words):
    Path("pyproject.toml").write_text(f"[tool.vllm-harness]\n{line}\n")
    failure = cli("fuzz", "config").failure
    assert "pyproject.toml" in failure
    assert words in failure
