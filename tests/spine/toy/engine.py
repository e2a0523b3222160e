"""Installed as `vllm.engine` in the toy target: a validator with planted defects."""

import ctypes
import os
import subprocess
import sys
import time
import types

from vllm_harness.gpu.own_work import OwnWork

SLOTS = types.SimpleNamespace(free=0)  # asking for any other is a defect of its own
cases_seen = 0


def start(options):
    global cases_seen
    cases_seen += 1
    time.sleep(options.get("seconds", 0))
    if options.get("size", 0) > 90:
        raise ValueError(f"size {options['size']} is over 90")
    if options.get("fast") and options.get("size", 0) >= 8:
        return None + 1
    if options.get("stale") and cases_seen > 1:
        return SLOTS.left_by_an_earlier_case
    misbehave(options.get("do"))
    return getattr(SLOTS, options.get("slot", "free"))


def misbehave(action):
    if action and action.startswith("our "):  # as when vLLM calls a reference or has a kernel compiled
        with OwnWork("compiling the kernel toy"):
            misbehave(action.removeprefix("our "))
    if action == "share the time":
        with OwnWork("compiling the kernel toy"):
            time.sleep(3)
        time.sleep(3)
    if action == "segfault":
        ctypes.string_at(0)
    if action == "exit":
        os._exit(3)
    if action == "hog":
        hoard = b"x" * (200 << 20)
        time.sleep(len(hoard))
    if action == "spawn":
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    if action in ("hang", "spawn"):
        time.sleep(600)


def compute(size):
    return size * 2
