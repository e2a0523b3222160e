"""Replaces things in other packages: loudly if they are gone, and before anything else has seen them."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from vllm_harness.gpu.errors import Unsupported, passes_on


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


def replace_everywhere(module: ModuleType, name: str, replacement: Any, *, package: str) -> None:
    """Replace a name in its module, and in each module of `package` that has imported it."""
    original = getattr(module, name, None)
    replace(module, name, replacement)
    for other_name, other in list(sys.modules.items()):
        if other_name.startswith(f"{package}.") and vars(other).get(name) is original:
            setattr(other, name, replacement)


def returning(value: Any = None) -> Callable[..., Any]:
    """A new function each time, since Dynamo asserts that torch's functions are distinct objects."""
    return lambda *args, **kwargs: value


class _AfterImport:
    """An import hook that runs actions on modules, once each."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[Any], object]]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name not in self.actions or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            @passes_on
            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                for action in self.actions.pop(name, ()):
                    action(module)

            spec.loader.exec_module = execute_then_act
        return spec  # type: ignore[no-any-return]


_AFTER_IMPORT = _AfterImport()


def after_import(name: str, action: Callable[[Any], object]) -> None:
    """Run `action` on a module before anything else sees it, or now if it is already loaded."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    _AFTER_IMPORT.actions.setdefault(name, []).append(action)
    if _AFTER_IMPORT not in sys.meta_path:
        sys.meta_path.insert(0, _AFTER_IMPORT)
