"""Loads a user's own oracles and rules into the controller."""

from __future__ import annotations

import functools
import importlib
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_harness.errors import HarnessError
from vllm_harness.records.finding import Violation
from vllm_harness.records.trial import Oracle, Trial


@functools.cache
def load_oracles(module: str) -> tuple[Oracle, ...]:
    """The list `ORACLES` of a module or .py file."""
    local = Path(module if module.endswith(".py") else module.replace(".", "/") + ".py")
    try:
        found = runpy.run_path(str(local)) if local.is_file() else vars(importlib.import_module(module))
    except Exception as error:
        raise HarnessError(f"cannot load the oracles in {module}: {type(error).__name__}: {error}") from None
    oracles = found.get("ORACLES")
    if not isinstance(oracles, list | tuple) or not oracles or not all(map(callable, oracles)):
        raise HarnessError(f"{module} must define ORACLES, a list of functions")
    return tuple(_blamed_on(module, oracle) for oracle in oracles)


def _blamed_on(module: str, oracle: Oracle) -> Oracle:
    def run(trial: Trial[Any]) -> Iterator[Violation]:
        try:
            yield from oracle(trial) or ()
        except HarnessError:
            raise
        except Exception as error:
            name = getattr(oracle, "__name__", oracle)
            raise HarnessError(
                f"the oracle {name} in {module} failed on [{trial.case.describe()}]: "
                f"{type(error).__name__}: {error}"
            ) from None

    return run
