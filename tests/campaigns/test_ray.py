"""`fuzz --ray` on a real cluster of two nodes, on loopback."""

import json
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from ..spine.toy.fixtures import wait_for

SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # with this off, Ray keeps to loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "TOY_DEFECT_ODDS": "0.05",
}
QUICK_TO_NOTICE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}


@pytest.fixture
def cluster(toy, monkeypatch):
    for name, value in SETTINGS.items():
        monkeypatch.setenv(name, value)
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # With the dashboard and usage statistics both off, this process would still ask cloud metadata services.
    monkeypatch.setattr(Node, "start_api_server", lambda *_, **__: None)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, since it holds Unix sockets
        monkeypatch.setenv("RAY_TMPDIR", folder)
        cluster = Cluster(enable_token_auth=False)
        try:
            node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "include_log_monitor": False}
            cluster.add_node(**node, include_dashboard=False, no_monitor=True, _system_config=QUICK_TO_NOTICE)
            yield cluster, cluster.add_node(**node)
        finally:
            cluster.shutdown()


def ancestors(pid):
    while pid > 1:
        yield pid
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def test_a_search_on_two_nodes_survives_the_loss_of_an_actor_and_of_a_node(cluster, processes, toy, log):
    cluster, second = cluster
    second_raylet = second.all_processes["raylet"][0].process.pid
    options = ["--vllm", toy.name, "--known", "none", "--json", "out.json", "--jobs", "2", "--budget", "1h"]
    controller = processes.start("fuzz", "config", "--ray", cluster.address, *options)

    def after_more_cases(count):
        goal = len(log()) + count
        wait_for(lambda: len(log()) >= goal or controller.poll() is not None, 300)
        assert controller.poll() is None, controller.stdout.read()

    def actor(*, on_second):
        """The actor that ran the latest case, if it is on that node."""
        after_more_cases(1)
        try:
            _, _, actor, *above = ancestors(log()[-1][0])
        except (OSError, ValueError):  # that case's process is gone
            return None
        return actor if (second_raylet in above) == on_second else None

    wait_for(lambda: actor(on_second=True), 300)
    os.kill(first := wait_for(lambda: actor(on_second=False), 300), signal.SIGKILL)
    wait_for(lambda: actor(on_second=False) not in (None, first), 300)
    cluster.remove_node(second, allow_graceful=False)
    after_more_cases(150)
    controller.send_signal(signal.SIGINT)
    output = controller.communicate(timeout=120)[0]
    assert Path("out.json").exists(), (controller.returncode, output)
    report = json.loads(Path("out.json").read_text())
    assert "Traceback" not in output
    assert (report["counts"]["unsupported"], report["problems"]) == (0, [])
    assert report["counts"]["cases"] > 30
    assert {tuple(finding["case"]["options"]) for finding in report["findings"]} == {("slot",)}
    wait_for(lambda: not any(Path(f"/proc/{pid}/cwd").exists() for pid, _ in log()))


def test_ctrl_c_leaves_a_report_though_threads_are_calling_ray(cluster, processes, toy, log):
    options = ["--vllm", toy.name, "--known", "none", "--json", "out.json", "--jobs", "3", "--budget", "1h"]
    for _ in range(4):  # it is a race
        controller, goal = (
            processes.start("fuzz", "config", "--ray", cluster[0].address, *options),
            len(log()) + 30,
        )
        wait_for(lambda goal=goal: len(log()) >= goal, 300)
        controller.send_signal(signal.SIGINT)
        output = controller.communicate(timeout=120)[0]
        assert controller.returncode == 130, output
        assert json.loads(Path("out.json").read_text())["interrupted"]
        Path("out.json").unlink()


def test_without_ray_the_extra_is_named(cli, toy, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    result = cli("fuzz", "config", "--vllm", toy.name, "--known", "none", "--ray", "auto")
    assert "the extra `ray`" in result.failure


def test_an_address_where_no_cluster_listens_gives_one_message(cli, toy, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", object())
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        result = cli("fuzz", "config", "--vllm", toy.name, "--known", "none", "--ray", address)
    assert f"cannot join the Ray cluster at {address}" in result.failure
