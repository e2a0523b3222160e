"""A Python environment as a target."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path

from vllm_harness.errors import HarnessError
from vllm_harness.targets.target import Target

# Finds vLLM without importing it, which would take ten seconds.
_PROBE = """
import importlib.metadata, importlib.util, json, sys
spec = importlib.util.find_spec("vllm")
version = next((found.version for found in importlib.metadata.distributions(name="vllm")), "unknown")
print(json.dumps({"python": sys.version_info[:2], "origin": spec and spec.origin, "version": version}))
"""


def environment_target(python: Path, name: str) -> Target:
    try:
        probe = subprocess.run(
            [python, "-B", "-E", "-c", _PROBE], capture_output=True, cwd="/", timeout=120, input=b""
        )
        found = json.loads(probe.stdout.splitlines()[-1])
        python_version, origin = tuple(found["python"]), found["origin"]
    except OSError as error:
        raise HarnessError(f"cannot run {python}: {error.strerror}") from None
    except (subprocess.TimeoutExpired, ValueError, LookupError, TypeError):
        raise HarnessError(f"{python} is not a working Python interpreter") from None
    if not origin:
        raise HarnessError(f"{name} has no vLLM installed; install it there, or give --vllm a release number")
    if python_version < (3, 11):
        raise HarnessError(
            f"{name} has Python {'.'.join(map(str, python_version))}; workers need 3.11 or later"
        )
    return Target(name=name, python=python, package=Path(origin).parent, version=found["version"])
