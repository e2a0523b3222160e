"""Loads a user's plugin into a worker."""

from __future__ import annotations

import contextlib
import dis
import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from vllm_harness.errors import HarnessError
from vllm_harness.inside.errors import PLUGIN_ROOTS, one_line

# The user's working directory and PYTHONPATH. They stay off `sys.path`, where they could shadow the target.
SEARCH_PATH: list[str] = []
_registered: set[str] = set()
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "DELETE_ATTR", "DELETE_SUBSCR")
_MUTATORS = ("setattr", "update", "setdefault", "append", "extend", "insert", "add", "pop")


def import_user_module(name: str) -> ModuleType:
    """`name` is a module of the target's environment or of SEARCH_PATH, or the path of a .py file."""
    module = _import(name)
    top = sys.modules.get(module.__name__.partition(".")[0], module)
    root = Path(next(iter(getattr(top, "__path__", ())), None) or top.__file__ or "")
    if top.__name__ not in ("vllm", "vllm_harness"):
        PLUGIN_ROOTS[str(root)] = root.name  # a plugin's guards and crashes are judged like vLLM's own
    return module


def _import(name: str) -> ModuleType:
    try:
        if name.endswith(".py"):
            path = _located(name)
            return _execute(importlib.util.spec_from_file_location(path.stem, path), name)
        top = name.partition(".")[0]
        if top not in sys.modules and importlib.util.find_spec(top) is None:
            _execute(PathFinder.find_spec(top, SEARCH_PATH), name)
        return importlib.import_module(name)
    except HarnessError:
        raise
    except Exception as error:
        raise HarnessError(f"cannot load {name}: {one_line(error)}") from None


def source_of(name: str) -> bytes:
    """A module's source without importing it or its package; empty if there is none."""
    if name.endswith(".py"):
        path = _located(name)
    else:
        top, *inner = name.split(".")
        spec = importlib.util.find_spec(top) or PathFinder.find_spec(top, SEARCH_PATH)
        for part in inner:
            spec = spec and PathFinder.find_spec(part, spec.submodule_search_locations or [])
        path = Path(spec.origin if spec and spec.origin else "")
    return path.read_bytes() if path.suffix == ".py" and path.is_file() else b""


def _located(file: str) -> Path:
    return Path(SEARCH_PATH[0] if SEARCH_PATH else "", file)


def load_plugin(name: str) -> ModuleType:
    """Import it and, as vLLM does with a general plugin, call its `register()` once if it has one."""
    if name in _registered:
        return import_user_module(name)
    # An installed plugin may have been loaded by vLLM itself, and a platform's to ask it for its class.
    was_loaded = (Path(name).stem if name.endswith(".py") else name) in sys.modules
    with _watching_effects(Path(name).stem if name.endswith(".py") else name.partition(".")[0]) as effects:
        module = import_user_module(name)
        try:
            answer = module.register() if hasattr(module, "register") else None
        except Exception as error:
            raise HarnessError(f"register() of the plugin {name} failed: {one_line(error)}") from None
    if not (effects or isinstance(answer, str) or (was_loaded and name in _installed_plugins())):
        lack = "its register() changes nothing" if hasattr(module, "register") else "it has no register()"
        raise HarnessError(f"the plugin {name} registers nothing with vLLM: {lack}")
    _registered.add(name)
    return module


def _installed_plugins() -> set[str]:
    return {entry.module for entry in importlib.metadata.entry_points(group="vllm.general_plugins")}


@contextlib.contextmanager
def _watching_effects(package: str) -> Iterator[list[str]]:
    """Yields a list that stays empty unless the package calls vLLM or torch, or stores into some object."""
    effects: list[str] = []

    def package_of(frame: FrameType | None) -> str:
        return str(frame.f_globals.get("__name__", "")).partition(".")[0] if frame else ""

    def watch(frame: FrameType, event: str, called: Any) -> None:
        if event == "call" and package_of(frame) == package:
            stores = any(item.opname in _STORES for item in dis.get_instructions(frame.f_code))
            effects.extend([frame.f_code.co_name] if stores and not _is_class_body(frame) else [])
        elif (
            event == "call" and package_of(frame.f_back) == package and package_of(frame) in ("vllm", "torch")
        ):
            effects.extend([] if frame.f_code.co_name.startswith("__") else [frame.f_code.co_name])
        elif event == "c_call" and package_of(frame) == package and called.__name__ in _MUTATORS:
            effects.append(called.__name__)
        if effects:
            sys.setprofile(None)

    sys.setprofile(watch)
    try:
        yield effects
    finally:
        sys.setprofile(None)


def _is_class_body(frame: FrameType) -> bool:
    return "__qualname__" in frame.f_code.co_names and not frame.f_code.co_flags & inspect.CO_OPTIMIZED


def _execute(spec: ModuleSpec | None, name: str) -> ModuleType:
    if spec is None:
        raise HarnessError(
            f"cannot load {name}: neither the target nor the working directory has that module"
        )
    loaded = sys.modules.get(spec.name)
    if loaded is not None:
        if getattr(loaded, "__file__", None) != spec.origin:
            raise HarnessError(f"cannot load {name}: another module is called {spec.name!r}; rename the file")
        return loaded
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if spec.loader:
        spec.loader.exec_module(module)
    return module
