"""Installs vLLM releases into the cache, once each."""

from __future__ import annotations

import collections
import dataclasses
import datetime
import fcntl
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from vllm_harness.errors import HarnessError
from vllm_harness.files.cache import cache_root, hold
from vllm_harness.targets.environments import environment_target
from vllm_harness.targets.target import Target

Say = Callable[[str], None]

RELEASE = re.compile(r"v?(\d+(?:\.\d+){2,3}(?:(?:a|b|rc|\.post)\d+)?)")
INSTALLED = re.compile(rf"{RELEASE.pattern}|commit-[0-9a-f]{{12}}")  # the names of the cache's environments
READY = ".ready"  # written last: a folder without it is the remains of an interrupted install
RELEASE_COST = "about 9 GB, or 1 GB if another release has the same torch"


def releases_folder() -> Path:
    return cache_root() / "releases"


def is_installed(folder: Path) -> bool:
    return (folder / READY).exists() and (folder / "bin" / "python").exists()


def release_target(version: str, say: Say) -> Target:
    # Wheels only for vLLM itself: building it from source needs a CUDA toolkit and an hour.
    target = installed_target(
        version, lambda: ["--only-binary", "vllm", *_of_its_own_date(version), f"vllm=={version}"], say
    )
    return dataclasses.replace(target, name=version)


def installed_target(name: str, arguments: Callable[[], list[str]], say: Say) -> Target:
    """Return the cache's environment of that name. To make it, `uv pip install` gets `arguments()`."""
    folder = releases_folder() / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    hold(folder)
    if not is_installed(folder):
        with folder.with_name(f".{name}.installing").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                say(f"Waiting for another run that is installing vLLM {name}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not is_installed(folder):
                _install(folder, arguments, say, lock.fileno())
    return environment_target(folder / "bin" / "python", str(folder))


def _install(folder: Path, arguments: Callable[[], list[str]], say: Say, lock: int) -> None:
    name, free = folder.name, shutil.disk_usage(folder.parent).free / 1e9
    say(f"Installing vLLM {name} into {folder}, once. It takes {RELEASE_COST}; {free:.1f} GB are free.")
    shutil.rmtree(folder, ignore_errors=True)
    try:
        _uv(["venv", "--quiet", "--python", sys.executable, str(folder)], name, say, lock)
        _uv(["pip", "install", "--python", str(folder / "bin" / "python"), *arguments()], name, say, lock)
        (folder / READY).touch()
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def resolve_alone(requirement: str, *, lowest: bool = False, seconds: float = 120) -> dict[str, Any]:
    """Return what the user's index offers for vLLM, as an entry of a lock file. It is empty if nothing.

    That is the newest wheel. With `lowest` it is the oldest release, with its source distribution too.
    """
    choice = "--resolution=lowest" if lowest else "--only-binary=vllm"
    command = [find_uv_bin(), "pip", "compile", "-q", "--no-deps", choice, "--format=pylock.toml"]
    command += ["--python", sys.executable, "-"]
    try:
        result = subprocess.run(
            command, input=requirement, capture_output=True, text=True, cwd="/", timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return {}
    return next(iter(tomllib.loads(result.stdout).get("packages", ())), {})


def _of_its_own_date(version: str) -> list[str]:
    """A later transformers may break a release, which sets it no bound. Some indexes give no dates."""
    uploads = [wheel.get("upload-time") for wheel in resolve_alone(f"vllm=={version}").get("wheels", ())]
    dates = [time + datetime.timedelta(days=1) for time in uploads if time]
    return ["--exclude-newer", max(dates).isoformat()] if dates else []


def _uv(arguments: list[str], version: str, say: Say, lock: int) -> None:
    tail: collections.deque[str] = collections.deque(maxlen=12)
    # From the root folder, so that a project's own uv settings do not shape the release.
    with subprocess.Popen(
        [find_uv_bin(), "--color", "never", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        cwd="/",
        pass_fds=(lock,),  # if this run is killed and uv goes on, the next run must wait for it
    ) as process:
        assert process.stdout
        try:
            for line in map(str.strip, process.stdout):
                tail.append(line)
                if line.startswith(("Resolved", "Downloaded", "Prepared", "Installed")):
                    say(f"  {line}")
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        raise HarnessError(f"cannot install vLLM {version}: {_cause(' '.join(tail))}")


def _cause(output: str) -> str:
    if "No space left on device" in output or "quota exceeded" in output:
        return "the disk is full; free some space, or move VLLM_HARNESS_CACHE and UV_CACHE_DIR"
    if "no version of vllm" in output:
        return "there is no such release"
    return f"uv said: {output}"
