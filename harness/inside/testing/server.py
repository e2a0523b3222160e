"""Imports what a tree's tests share, and then forks a pytest for each job. It takes a socket's number."""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import sys
import traceback
from pathlib import Path

import pytest

from vllm_harness.inside import probes
from vllm_harness.inside.executing.collecting import freeze_imports
from vllm_harness.inside.testing.sampling import Sampler
from vllm_harness.records.testing import PROBES_VARIABLE, PytestJob
from vllm_harness.strategies.plain import from_plain

_FLAGS = ("-q", "--tb=short", "-p", "no:cacheprovider", "-p", "no:randomly", "-o", "addopts=", "--rootdir=.")


def serve(control: socket.socket) -> None:
    sys.path.insert(0, str(Path.cwd()))
    gc.disable()  # imports make millions of objects, and none of them is garbage
    for name in ("vllm", "tests.conftest"):
        with contextlib.suppress(Exception):  # pytest meets the error again, and reports it
            importlib.import_module(name)
    freeze_imports()
    gc.enable()
    on_import, children = probes.taken(), []
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        while channels := socket.recv_fds(control, 1, 1)[1]:
            if not (child := os.fork()):
                control.close()
                _run(socket.socket(fileno=channels[0]), on_import)
            children.append(child)
            os.close(channels[0])
    finally:  # the controller has gone
        for child in children:
            with contextlib.suppress(OSError):
                os.killpg(child, signal.SIGKILL)


def _run(channel: socket.socket, on_import: set[int]) -> None:
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        channel.set_inheritable(False)

        def send(message: dict[str, object]) -> None:
            channel.sendall(json.dumps(message).encode() + b"\n")

        send({"process": os.getpid()})
        job = from_plain(PytestJob, json.loads(channel.makefile().readline()))
        scratch = Path(os.environ["TMPDIR"], str(os.getpid()))
        os.environ[PROBES_VARIABLE] = f"{scratch}.probes"
        probes.log_to(os.environ[PROBES_VARIABLE])
        sampler = Sampler(job, send, on_import)
        sys.addaudithook(sampler.note_made_up_model)
        pytest.main([job.file, *_FLAGS, f"--basetemp={scratch}"], plugins=[sampler])
        sampler.finish()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
