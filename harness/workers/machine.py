"""How many workers this machine has room for."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

WORKER_BYTES = 2500 << 20
_CGROUP = Path("/sys/fs/cgroup")


def available_memory() -> int:
    """In bytes. A container's limit counts, since /proc shows the host."""
    found = re.search(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())
    available = int(found[1]) << 10 if found else WORKER_BYTES
    with contextlib.suppress(OSError, ValueError, KeyError):  # no cgroup, or no limit
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(available, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    return available


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        return max(1, min(cores, round(quota / period)))
    return cores


def default_jobs() -> int:
    return max(1, min(usable_cores(), available_memory() // WORKER_BYTES))
