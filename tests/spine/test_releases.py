"""Releases are installed by real uv, from a folder of tiny wheels; and the cache is listed and pruned."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from vllm_harness.files.cache import use_marker
from vllm_harness.targets import releases
from vllm_harness.targets.resolve import resolve_target

from .toy.wheels import use_only, write_wheel


@pytest.fixture
def cache(toy, monkeypatch, tmp_path):
    (wheels := tmp_path / "wheels").mkdir()
    for version in ("9.0.0", "9.1.0"):
        write_wheel(wheels, "vllm", version)
    use_only(wheels, monkeypatch, offline=True)
    return tmp_path / "cache"


def unused_release(cache, version, *, days_ago=0, ready=True):
    folder = cache / "releases" / version
    (folder / "bin").mkdir(parents=True)
    (folder / "bin" / "python").write_bytes(bytes(2_000_000))
    if ready:
        (folder / releases.READY).touch()
    use_marker(folder).touch()
    os.utime(use_marker(folder), (time.time() - days_ago * 86400,) * 2)
    return folder


def test_two_runs_at_once_install_a_release_once_and_say_its_cost_first(cache):
    said = []
    with ThreadPoolExecutor() as threads:
        targets = list(threads.map(lambda spec: resolve_target(spec, say=said.append), ["9.0.0", "v9.0.0"]))
    assert targets[0] == targets[1]
    assert targets[0].version == "9.0.0"
    (announcement,) = [line for line in said if line.startswith("Installing")]
    assert "GB are free" in announcement


def test_ctrl_c_during_an_install_leaves_no_release(cache):
    def interrupt(line):
        if "Resolved" in line:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resolve_target("9.0.0", say=interrupt)
    assert not (cache / "releases" / "9.0.0").exists()


def test_the_remains_of_a_killed_install_are_replaced(cache):
    unused_release(cache, "9.1.0", ready=False)
    assert resolve_target("9.1.0").version == "9.1.0"


def test_an_unknown_release_gives_one_message(cache, cli):
    assert "there is no such release" in cli("fuzz", "config", "--known", "none", "--vllm", "9.9.9").failure
    assert not (cache / "releases" / "9.9.9").exists()


def test_a_disk_that_fills_during_an_install_gives_one_message(cache, cli, tmp_path, monkeypatch):
    (uv := tmp_path / "failing-uv").write_text(
        "#!/bin/sh\necho 'No space left on device (os error 28)'; exit 2"
    )
    uv.chmod(0o755)
    monkeypatch.setattr(releases, "find_uv_bin", lambda: uv)
    assert "the disk is full" in cli("fuzz", "config", "--known", "none", "--vllm", "9.0.0").failure


def test_the_cache_is_listed_with_sizes_and_states(cache, cli):
    unused_release(cache, "8.0.0", ready=False)
    resolve_target("9.0.0")
    rows = {line.split()[0]: line for line in cli("cache", "list").out.splitlines()}
    assert "2.0 MB" in rows["8.0.0"]
    assert rows["8.0.0"].endswith("an interrupted install")
    assert rows["9.0.0"].endswith("in use")


def test_prune_takes_the_old_and_the_unfinished_and_nothing_that_is_not_ours(cache, cli):
    old, recent = unused_release(cache, "7.0.0", days_ago=40), unused_release(cache, "8.0.0", days_ago=5)
    unfinished = unused_release(cache, "8.1.0", ready=False)
    (cache / "thesis").mkdir()
    assert cli("cache", "prune", "--dry-run").out.count("Would remove") == 2
    assert old.exists()
    cli("cache", "prune")
    assert [folder.exists() for folder in (old, recent, unfinished)] == [False, True, False]
    assert "did you mean '8.0.0'" in cli("cache", "prune", "8.0.1").failure
    cli("cache", "prune", "--all")
    assert (recent.exists(), (cache / "thesis").exists()) == (False, True)


def test_a_release_is_not_pruned_while_another_process_uses_it(cache, cli):
    script = "from vllm_harness.targets.resolve import *; print(resolve_target('9.0.0'), flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as user:
        assert user.stdout.readline()
        assert "in use" in cli("cache", "prune", "9.0.0").failure
        assert "kept: 9.0.0" in cli("cache", "prune", "--all").out
        assert releases.is_installed(cache / "releases" / "9.0.0")
        user.kill()
    assert cli("cache", "prune", "9.0.0").status == 0
    assert not (cache / "releases" / "9.0.0").exists()
