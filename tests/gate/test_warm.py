"""Workers that are left to the next command."""

import os
import signal
import tempfile
import time
from pathlib import Path

import pytest

from vllm_harness.errors import HarnessError
from vllm_harness.runner.session import Session
from vllm_harness.targets.resolve import resolve_target
from vllm_harness.workers import warm

from ..spine.toy.fixtures import make_environment, wait_for
from ..spine.toy.suite import case


@pytest.fixture(autouse=True)
def folder(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield tmp_path / f"vllm-harness-warm-{os.geteuid()}"
    warm.end_all()


def command(target, seconds=60):
    """The verdict on one case, and the worker that gave it."""
    time.sleep(0.05)  # a file that is as new as the worker may be newer
    with warm.keeping_warm(seconds), Session(target, jobs=1) as session:
        verdict = session.run(case(size=85)).verdict
        return verdict, os.getpgid(session.run(case()).facts["pid"])


def is_gone(worker):
    return not Path(f"/proc/{worker}/cwd").exists()


def test_a_worker_is_kept_only_if_asked_and_ends_when_idle(toy, folder):
    assert is_gone(command(toy, 0)[1])
    worker = command(toy)[1]
    assert command(toy, 0.2)[1] == worker
    wait_for(lambda: is_gone(worker) and not list(folder.iterdir()))


def test_an_edit_is_seen_at_once_though_size_and_time_are_as_before(toy, checkout):
    target, source = resolve_target(str(checkout.path), toy.name), checkout.path / "vllm/engine.py"
    first, before = command(target), source.stat()
    assert command(target) == first == ("accepted", first[1])
    checkout.edit("> 90", "> 80")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert command(target)[0] == "refused"
    wait_for(lambda: is_gone(first[1]))


def test_a_change_to_the_environment_is_seen(tmp_path, monkeypatch):
    target = resolve_target(str(make_environment(tmp_path / "own")))
    packages, workers = target.package.parent, [command(target)[1]]
    for change in (
        lambda: (packages / "installed.py").touch(),
        lambda: (packages / "toy_handler.py").touch(),
        lambda: monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path)),
    ):
        assert command(target)[1] == workers[-1]
        change()
        workers.append(command(target)[1])
    assert len(set(workers)) == 4


def test_a_worker_whose_source_changed_while_it_ran_is_not_kept(toy, checkout):
    target = resolve_target(str(checkout.path), toy.name)
    with warm.keeping_warm(60), Session(target, jobs=1) as session:
        session.run(case())
        checkout.edit("> 90", "> 80")
    assert command(target)[0] == "refused"


def test_a_kept_worker_that_was_killed_is_replaced(toy):
    worker = command(toy)[1]
    os.kill(worker, signal.SIGKILL)
    assert command(toy)[1] != worker


def test_a_folder_that_others_can_enter_is_refused(toy, folder):
    folder.mkdir()
    folder.chmod(0o755)
    with pytest.raises(HarnessError, match="not private"):
        command(toy)
    folder.chmod(0o700)


def test_the_option_keeps_a_worker_that_records_as_a_new_one_does(gate, checkout, cli):
    checkout.edit("import sys\n", "import sys, json\n")
    time.sleep(0.05)
    first, again = (gate("--keep-warm", "1m").report["changed"] for _ in range(2))
    assert first == again and first[0]["not_run"] == []
    assert cli("cache", "stop").out == "Stopped 1 warm worker.\n"
