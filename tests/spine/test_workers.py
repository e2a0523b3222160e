"""A bad case costs one case, leaves nothing to the next, and no worker outlives its controller."""

import os
import signal
import threading
from pathlib import Path

import pytest

from vllm_harness.files.findings import write_finding
from vllm_harness.records.finding import Finding
from vllm_harness.runner.session import Session
from vllm_harness.workers import machine, pool

from .toy.fixtures import wait_for
from .toy.suite import ToySuite, case


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


@pytest.mark.parametrize(
    ("action", "verdict", "words", "where"),
    [
        ("segfault", "crashed", "died of SIGSEGV", "vllm/engine.py:misbehave"),
        ("hang", "crashed", "no result after 0.3 s", "vllm/engine.py:misbehave"),
        ("exit", "crashed", "exited with status 3", "worker"),
        ("hog", "unsupported", "GiB of memory", None),
        ("our segfault", "unsupported", "died of SIGSEGV while compiling the kernel toy", None),
        ("our hang", "unsupported", "over 0.3 s, most of it compiling the kernel toy", "worker"),
        ("our hog", "unsupported", "GiB of memory while compiling the kernel toy", None),
    ],
)
def test_a_case_that_ends_its_process_costs_only_itself(session, monkeypatch, action, verdict, words, where):
    worker = parent_of(session.run(case()).facts["pid"])
    with monkeypatch.context() as patch:
        patch.setattr(ToySuite, "hang_seconds", 0.3 if action.endswith("hang") else 60)
        outcome = session.run(case(do=action))
    assert (outcome.verdict, outcome.stage, outcome.error and outcome.error.where) == (
        verdict,
        "config",
        where,
    )
    assert words in outcome.message
    assert parent_of(session.run(case()).facts["pid"]) == worker


def test_our_own_time_does_not_count_toward_a_hang(session, monkeypatch):
    monkeypatch.setattr(ToySuite, "hang_seconds", 5)
    assert session.run(case(do="share the time")).verdict == "accepted"


def test_a_process_is_reused_unless_a_case_spoils_it_or_wants_a_fresh_one(session):
    runs = [(case(), False), (case(dirty=True), False), (case(), False), (case(), False), (case(), True)]
    assert [session.run(item, fresh=fresh).facts["cases_seen"] for item, fresh in runs] == [1, 2, 1, 2, 1]


@pytest.mark.parametrize("victim", [lambda pid: pid, parent_of], ids=["child", "worker"])
def test_a_kill_from_outside_is_no_verdict_and_the_case_runs_again(session, log, victim):
    threading.Thread(target=lambda: os.kill(victim(wait_for(log)[0][0]), signal.SIGKILL)).start()
    assert session.run(case(seconds=1)).verdict == "accepted"
    assert len({pid for pid, _ in log()}) == 2


def test_a_case_that_is_killed_every_time_is_unsupported(session, log):
    def kill_each():
        for attempt in range(pool.ATTEMPTS):
            os.kill(wait_for(lambda: log()[attempt:])[0][0], signal.SIGKILL)  # noqa: B023

    threading.Thread(target=kill_each).start()
    assert session.run(case(do="hang")) == pool.KEEPS_DYING


@pytest.mark.parametrize(
    ("ending", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_nothing_is_left_of_a_controller_that_is_stopped_in_mid_case(processes, toy, ending, status):
    finding = Finding("crash-0000-00000000", "crash", "config", "", "", False, case(do="spawn"))
    write_finding(Path("stuck.json"), finding, {})
    controller = processes.start("replay", "stuck.json", "--vllm", toy.name)
    wait_for(lambda: len(processes.workers()) == 4)  # the worker, its watcher, its child, and the child's
    controller.send_signal(ending)
    assert "Traceback" not in controller.communicate(timeout=60)[0]
    assert controller.returncode == status
    wait_for(lambda: not processes.workers() and not list(processes.scratch.iterdir()))


def test_a_worker_inherits_neither_tokens_nor_switches(session, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "private")
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "private")
    environment = session.run(case(tell=True)).facts["environment"]
    assert "private" not in environment.values()
    assert "VLLM_HARNESS_CACHE" not in environment
    assert environment["HOME"] != str(Path.home())


def test_a_worker_writes_nothing_into_its_target(session, toy):
    before = set(toy.python.parents[1].rglob("*"))
    session.run(case())
    assert set(toy.python.parents[1].rglob("*")) == before
    assert not list(toy.package.rglob("*.pyc"))


def test_idle_workers_are_retired_when_memory_is_short(toy, monkeypatch):
    monkeypatch.setattr(pool, "available_memory", lambda: 0)
    with Session(toy, jobs=1) as session:
        first = parent_of(session.run(case()).facts["pid"])
        session.run(case().replace(gpu="T4"))
        assert not Path(f"/proc/{first}").exists()


@pytest.mark.parametrize(
    ("quota", "gigabytes", "jobs"),
    [("max 100000", 64, 8), ("200000 100000", 64, 2), ("max 100000", 8, 2), ("max 1", 1, 1)],
)
def test_jobs_fit_the_cores_and_memory_of_a_container(monkeypatch, tmp_path, quota, gigabytes, jobs):
    (tmp_path / "cpu.max").write_text(quota)
    (tmp_path / "memory.max").write_text(str(gigabytes << 20))
    (tmp_path / "memory.stat").write_text(f"anon {1 << 20}\nfile {1 << 40}\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "WORKER_BYTES", 2500 << 10)  # all scaled down, to fit any real machine
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    assert machine.default_jobs() == jobs
