"""A throwaway virtual environment whose Python has the target's packages, and starts with the software GPU.

Every process that a command starts with that Python has both, whatever variables it is given.
"""

from __future__ import annotations

import dataclasses
import json
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_harness.errors import HarnessError
from vllm_harness.files.cache import cache_folder
from vllm_harness.records.execution import JOURNAL_VARIABLE, ExecSetup
from vllm_harness.targets.target import Target
from vllm_harness.workers.environment import own_packages, where_to_import

# Run by the target's Python, with the new environment's folder and then those of more packages.
_CREATE = """
import importlib.metadata, json, site, sys, sysconfig, venv
folder, *extras = sys.argv[1:]
venv.create(folder, symlinks=True)
sites = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
packages = importlib.metadata.distributions(path=extras + sites)
points = [point for package in packages for point in package.entry_points if point.group == "console_scripts"]
print(json.dumps({
    "sites": sites,
    "own": sysconfig.get_path("purelib", "venv", {"base": folder}),
    "scripts": {point.name: [point.module, point.attr] for point in reversed(points)},
}))
"""
# What libraries build for the software GPU must never reach the caches that a real one reads.
_CACHES = (
    *("VLLM_CACHE_ROOT", "DG_JIT_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "TORCHINDUCTOR_CACHE_DIR"),
    *("TILELANG_CACHE_DIR", "CUTE_DSL_CACHE_DIR"),
)
_PLUGIN = "vllm_harness.inside.executing.pytest_hooks"


def create_environment(
    target: Target, setup: ExecSetup, extras: Sequence[Path | None], given: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """Make it in the setup's folder, and return `given` with the variables that a command needs to use it."""
    folder, launch = Path(setup.folder), where_to_import(target, *extras)
    root = folder / "environment"
    command = [str(target.python), "-B", "-E", "-c", _CREATE, str(root), *launch["extras"]]
    made = subprocess.run(command, capture_output=True, text=True, cwd="/", input="")
    if made.returncode:
        raise HarnessError(f"cannot make an environment for {target.describe()}: {made.stderr.strip():.400}")
    found = json.loads(made.stdout.splitlines()[-1])
    launch["packages"]["vllm"] = str(target.package)  # the working directory may hold another
    launch |= {
        "sites": found["sites"],
        "bytecode": str(cache_folder("bytecode")),
        "setup": dataclasses.asdict(setup),
    }
    (settings := folder / "launch").write_text(json.dumps(launch))
    (folder / "journal").touch()
    _write_start(Path(found["own"]), settings)
    for name, (module, function) in found["scripts"].items():
        _write_script(root / "bin", name, module, function)
    return _variables(root, target, setup, given)


def _write_start(packages: Path, settings: Path) -> None:
    (packages / "vllm_harness_boot.py").write_bytes(
        (own_packages()["vllm_harness"] / "inside/boot.py").read_bytes()
    )
    (packages / "vllm-harness.pth").write_text(
        f"import vllm_harness_boot; vllm_harness_boot.start_process_of_exec({str(settings)!a})\n"
    )
    (plugin := packages / "software_gpu-0.dist-info").mkdir()
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: software-gpu\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(f"[pytest11]\nvllm-harness-exec = {_PLUGIN}\n")


def _write_script(folder: Path, name: str, module: str, function: str) -> None:
    """The target's own script would start the target's own Python. The first lines are both sh and Python."""
    if not (path := folder / name).exists():
        python = shlex.quote(str(folder / "python"))
        path.write_text(
            f"#!/bin/sh\n'''exec' {python} \"$0\" \"$@\"\n' '''\n"
            f"import sys\nfrom {module} import {function.partition('.')[0]}\n"
            f"if __name__ == '__main__':\n    sys.exit({function}())\n"
        )
        path.chmod(0o755)


def _variables(root: Path, target: Target, setup: ExecSetup, given: Mapping[str, str]) -> dict[str, str]:
    defaults = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    # vLLM warns of each variable with its prefix that it does not know.
    theirs = {name: value for name, value in given.items() if not name.startswith("VLLM_HARNESS_")}
    variables = defaults | theirs | {"VLLM_NO_USAGE_STATS": "1", "VIRTUAL_ENV": str(root)}
    folders = (root / "bin", target.python.parent, os.environ.get("PATH", os.defpath))
    variables["PATH"] = os.pathsep.join(map(str, folders))
    variables.pop(JOURNAL_VARIABLE, None)
    if setup.gpu:
        variables.pop("CUDA_VISIBLE_DEVICES", None)  # it names real GPUs
        variables |= {name: str(cache_folder("exec") / name.lower()) for name in _CACHES}
        variables |= {"TRITON_CACHE_DIR": str(cache_folder("triton")), "HUMMING_DISABLE_PARALLEL_BUILD": "1"}
    return variables
