"""Workers make no connection beyond loopback."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_harness.inside.network import NetworkRefused, confine_to_loopback

EMPTY_NETWORK = ["unshare", "--map-root-user", "--net"]
SECRET = "s3cr3tvalue"


def test_real_workers_want_no_route_beyond_loopback_and_echo_no_token(pinned_target, monkeypatch):
    if not shutil.which("unshare") or subprocess.run([*EMPTY_NETWORK, "true"]).returncode:
        pytest.skip("this machine allows no network namespaces, so workers' connections were NOT observed")
    monkeypatch.setenv("HF_TOKEN", SECRET)
    script = [sys.executable, "-P", Path(__file__).with_name("offline_run.py"), pinned_target.name, SECRET]
    output = subprocess.check_output([*EMPTY_NETWORK, *script], text=True)
    seen = json.loads(output)
    assert [outcome["verdict"] for outcome in seen["outcomes"]] == ["accepted"] * 3
    assert (seen["control"], seen["wanted"]) == (1, 0)
    assert SECRET not in output


def test_the_guard_passes_on_only_loopback_calls(monkeypatch):
    """Every call that the guard wraps is a mock here, so nothing is sent anywhere."""
    passed = []
    for name in ("connect", "connect_ex", "sendto"):
        monkeypatch.setattr(socket.socket, name, lambda _, *args: passed.append(args[-1][0]))
    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
        monkeypatch.setattr(socket, name, lambda host, *_: passed.append(host))
    confine_to_loopback()
    with socket.socket() as mock:
        calls = [
            lambda host: mock.connect((host, 80)),
            lambda host: mock.sendto(b"", (host, 80)),
            lambda host: socket.getaddrinfo(host, 80),
        ]
        for call in calls:
            call("127.0.0.1")
            with pytest.raises(NetworkRefused):
                call("mock.invalid")
    assert passed == ["127.0.0.1"] * 3
