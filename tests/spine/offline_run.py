"""Runs a case of each suite in an empty network namespace, and prints how often a route was wanted.

There, the kernel counts each attempt to reach an address that is not loopback, whatever library makes it.
"""

import fcntl
import json
import socket
import struct
import sys
from pathlib import Path

from vllm_harness.cli.try_command import serve_case
from vllm_harness.runner.session import Session
from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.strategies.plain import to_plain
from vllm_harness.strategies.speculative.case import RunCase
from vllm_harness.targets.resolve import resolve_target

SET_INTERFACE_FLAGS, UP = 0x8914, 1


def routes_wanted():
    names, values = map(str.split, Path("/proc/net/snmp").read_text().splitlines()[:2])
    version_6 = Path("/proc/net/snmp6")
    counters = dict(map(str.split, version_6.read_text().splitlines())) if version_6.exists() else {}
    return int(values[names.index("OutNoRoutes")]) + int(counters.get("Ip6OutNoRoutes", 0))


def main(target, secret):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    with socket.socket() as probe:
        probe.connect_ex(("127.0.0.1", 9))  # loopback is still down, so the counter must show this
        control = routes_wanted()
        fcntl.ioctl(probe, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    served = serve_case(["dense", "-tp", "2", "--hf-token", secret, "--api-key", secret])
    with Session(resolve_target(target), jobs=1) as session:
        outcomes = [to_plain(session.run(case)) for case in (served, KernelCase("unified"), RunCase())]
    print(json.dumps({"control": control, "wanted": routes_wanted() - control, "outcomes": outcomes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
