"""The toy target, and ways to run the harness on it. A worker of it starts in a tenth of a second."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path
from typing import NamedTuple

import pytest

from vllm_harness.cli.main import main
from vllm_harness.runner import session as session_module
from vllm_harness.targets.resolve import resolve_target

from . import suite

__all__ = ["cli", "log", "processes", "session", "toy", "toy_cache", "toy_target"]

HERE = Path(__file__).parent


def make_environment(folder, init="", version="1.0"):
    """A virtual environment, with the toy as its vLLM unless `init` is None."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    if init is not None:
        make_tree(packages, init)
        shutil.copy(HERE / "handler.py", packages / "toy_handler.py")
        (metadata := packages / f"vllm-{version}.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    return folder


def make_tree(folder, init="", mend=None):
    """`mend` is a text to find in the engine's source, and its replacement."""
    (folder / "vllm").mkdir(parents=True)
    (folder / "vllm" / "__init__.py").write_text(init)
    (folder / "vllm" / "engine.py").write_text((HERE / "engine.py").read_text().replace(*(mend or ("", ""))))
    return folder


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


@pytest.fixture(scope="session")
def toy_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def toy_target(tmp_path_factory):
    return resolve_target(str(make_environment(tmp_path_factory.mktemp("toy"))))


@pytest.fixture
def toy(monkeypatch, tmp_path, toy_cache, toy_target):
    """Every suite is the toy's, the cache is the tests' own, and the working directory is empty."""
    monkeypatch.setattr(session_module, "suite_class", suite.suite_class)
    monkeypatch.setenv("VLLM_HARNESS_CACHE", str(toy_cache))
    monkeypatch.setenv("TOY_LOG", str(tmp_path / "log"))
    monkeypatch.chdir(tmp_path)
    return toy_target


@pytest.fixture
def session(toy):
    with session_module.Session(toy, jobs=1) as session:
        yield session


@pytest.fixture
def log(tmp_path):
    """Gives the process id and the options of each case that has started."""

    def read():
        lines = (tmp_path / "log").read_text().split("\n")[:-1] if (tmp_path / "log").exists() else []
        return [
            (int(pid), json.loads(key).get("options", {}))
            for pid, key in (line.split(" ", 1) for line in lines)
        ]

    return read


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def failure(self):
        """The one message of a run that could not do its job."""
        assert self.status == 2
        (message,) = [line for line in self.err.splitlines() if line.startswith("vllm-harness: ")]
        assert self.err.endswith(f"{message}\n")
        return message


@pytest.fixture
def cli(toy, monkeypatch, capsys):
    """Runs `vllm-harness` in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["vllm-harness", *map(str, arguments)])
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as ending:
            main()
        signal.signal(signal.SIGTERM, handler)
        result = Result(ending.value.code, *capsys.readouterr())
        assert "Traceback" not in result.err, result.err
        return result

    return run


class Processes:
    """Runs `vllm-harness` in processes of its own, and knows their workers by where they work."""

    def __init__(self, scratch, cache):
        self.scratch, self._cache, self._started = scratch, cache, []

    def start(self, *arguments, prefix=(), **options):
        env = {
            **os.environ,
            "TMPDIR": str(self.scratch),
            "PYTHONPYCACHEPREFIX": str(self._cache / "bytecode"),
        }
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        process = subprocess.Popen(
            [*prefix, sys.executable, "-P", HERE / "suite.py", *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=env,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
            **options,
        )
        self._started.append(process)
        return process

    def workers(self):
        found = []
        for link in Path("/proc").glob("[0-9]*/cwd"):
            with contextlib.suppress(OSError):
                if str(link.readlink()).startswith(f"{self.scratch}/"):
                    found.append(int(link.parent.name))
        return found

    def end(self):
        for process in self._started:
            process.kill()
            process.wait()
            process.stdout.close()


@pytest.fixture
def processes(toy, toy_cache, tmp_path):
    (tmp_path / "scratch").mkdir()
    processes = Processes(tmp_path / "scratch", toy_cache)
    yield processes
    processes.end()
