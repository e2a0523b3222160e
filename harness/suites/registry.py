"""The suites by name."""

from __future__ import annotations

import importlib
from collections.abc import Iterable

from vllm_harness.errors import HarnessError
from vllm_harness.records.suite_names import SEARCH_SUITES
from vllm_harness.strategies.plain import suggestion
from vllm_harness.suites.base import Suite


def check_suite_name(name: str, choices: Iterable[str] = SEARCH_SUITES) -> str:
    if name not in choices:
        raise HarnessError(f"unknown suite {name!r}; {suggestion(name, choices)}")
    return name


def suite_class(name: str) -> type[Suite]:
    """Imported on demand, since a suite brings in its strategies and Hypothesis."""
    module = importlib.import_module(f"vllm_harness.suites.{check_suite_name(name)}.plan")
    found: type[Suite] = getattr(module, f"{name.capitalize()}Suite")
    return found
