"""Replacing things in vLLM and torch: loudly, and in time."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from vllm_harness.inside.handler import Unsupported


def replace(owner: Any, name: str, replacement: Any) -> None:
    """Fails if the thing to replace is gone: a patch that misses would let the real one run unseen."""
    if not hasattr(owner, name):
        raise Unsupported(
            f"the simulation replaces {getattr(owner, '__name__', owner)}.{name}, which is gone"
        )
    setattr(owner, name, replacement)


def replace_present(owner: Any, replacements: dict[str, Any]) -> None:
    """For names that come and go between releases. At least one must be there."""
    present = [name for name in replacements if hasattr(owner, name)]
    for name in present or list(replacements)[:1]:
        replace(owner, name, replacements[name])


def replace_everywhere(module: ModuleType, name: str, replacement: Any) -> None:
    """Also in each of vLLM's modules that has imported the name."""
    original = getattr(module, name, None)
    replace(module, name, replacement)
    for other_name, other in list(sys.modules.items()):
        if other_name.startswith("vllm.") and vars(other).get(name) is original:
            setattr(other, name, replacement)


def returning(value: Any = None) -> Callable[..., Any]:
    """A new function each time, since Dynamo asserts that torch's functions are distinct objects."""
    return lambda *args, **kwargs: value


class _AfterImport:
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name, self.action = name, action

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self.name:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                self.action(module)

            spec.loader.exec_module = execute_then_act
        return spec  # type: ignore[no-any-return]


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Run `action` on a module before anything else sees it, or now if it is already loaded."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))
