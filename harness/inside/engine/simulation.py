"""Imports vLLM on a simulated GPU."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import json
import logging.config
import os
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from vllm_harness.errors import HarnessError
from vllm_harness.gpu.patching import after_import, replace, replace_everywhere, returning
from vllm_harness.inside.engine.platform_plugins import offer_platforms
from vllm_harness.inside.logs import captured_warnings
from vllm_harness.inside.plugins import load_plugin
from vllm_harness.strategies.engine.profiles import UNCOMPILED_ARCHITECTURE


def import_vllm_on(setup: dict[str, str]) -> set[str]:
    """Returns a set that fills with the switches that vLLM reads in this process."""
    read_early: set[str] = set()
    _remember_entry_points()
    after_import("vllm.envs", lambda envs: _watch_switches(envs, read_early))
    plugins = json.loads(setup["plugins"])
    platforms = offer_platforms(setup["platform"], plugins)
    after_import("vllm.transformers_utils.repo_utils", _retry_without_waiting)
    after_import("vllm.model_executor.models.registry", inspect_models_in_process)

    from vllm.model_executor.models.registry import ModelRegistry
    from vllm.platforms import current_platform

    if not (current_platform.is_cuda() or current_platform.is_out_of_tree()):
        raise HarnessError(
            f"it chose {type(current_platform).__name__}; the simulated GPU needs a CUDA build"
        )
    _keep_logging_as_it_is()
    ModelRegistry.register_model(
        UNCOMPILED_ARCHITECTURE, f"{__package__}.uncompiled_model:UncompiledForCausalLM"
    )
    for name in plugins:
        if name not in platforms:
            load_plugin(name)
    return read_early


def _remember_entry_points() -> None:
    """Some releases scan every installed package six times for one config: four fifths of a case's time."""
    scan = importlib.metadata.entry_points
    remembered = functools.cache(lambda search_path, **selection: scan(**selection))
    replace(importlib.metadata, "entry_points", lambda **selection: remembered(tuple(sys.path), **selection))


def _keep_logging_as_it_is() -> None:
    """Each start configures logging anew, which is slow and could hide the lines that a case records."""
    logging.getLogger("vllm").setLevel(logging.INFO)
    replace_everywhere(logging.config, "dictConfig", returning(), package="vllm")


def _retry_without_waiting(module: Any) -> None:
    """vLLM sleeps before it reads a bad config.json again, in case the network was at fault."""
    if hasattr(module, "time"):
        module.time = SimpleNamespace(**vars(time) | {"sleep": returning()})


def _watch_switches(envs: Any, read: set[str]) -> None:
    parent = os.getpid()

    def watched(name: str, getter: Callable[[], Any]) -> Callable[[], Any]:
        def get() -> Any:
            if os.getpid() == parent:
                read.add(name)
            return getter()

        return get

    envs.environment_variables.update(
        {name: watched(name, getter) for name, getter in envs.environment_variables.items()}
    )


def inspect_models_in_process(registry: Any) -> None:
    """vLLM inspects a model class in a subprocess, which would lack the simulated GPU."""

    def run_unheard(function: Callable[[], Any]) -> Any:
        with captured_warnings():  # nobody sees what that subprocess logs
            return function()

    replace(registry, "_run_in_subprocess", run_unheard)
