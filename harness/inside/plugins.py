"""Loads a user's plugin into a worker."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from vllm_harness.errors import HarnessError
from vllm_harness.inside.errors import PLUGIN_ROOTS, one_line

# The user's working directory and PYTHONPATH. They stay off `sys.path`, where they could shadow the target.
SEARCH_PATH: list[str] = []
_registered: set[str] = set()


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
    module = import_user_module(name)
    if name not in _registered and hasattr(module, "register"):
        _registered.add(name)
        try:
            module.register()
        except Exception as error:
            raise HarnessError(f"register() of the plugin {name} failed: {one_line(error)}") from None
    return module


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
