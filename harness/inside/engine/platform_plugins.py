"""Offers platforms to vLLM as an installed package would, through its platform entry points."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from vllm_harness.inside.engine.patching import after_import, replace
from vllm_harness.inside.plugins import import_user_module, source_of

_GROUP = "vllm.platform_plugins"
_SIMULATED = {"out-of-tree": "PlainPlatform", "out-of-tree-pcp": "ContextParallelPlatform"}


def offer_platforms(platform: str, plugins: list[str]) -> list[str]:
    """Returns the plugins that are not platforms, which are loaded once vLLM has been imported."""
    offers: dict[str, Callable[[], Any]] = {
        name: import_user_module(name).register for name in plugins if _registers_platform(source_of(name))
    }
    if platform in _SIMULATED:
        offers["simulated"] = lambda: f"{__package__}.out_of_tree.{_SIMULATED[platform]}"

    def extend(module: Any) -> None:
        installed = module.load_plugins_by_group
        replace(
            module,
            "load_plugins_by_group",
            lambda group: installed(group) | (offers if group == _GROUP else {}),
        )

    if offers:
        after_import("vllm.plugins", extend)
    return [name for name in plugins if name not in offers]


def _registers_platform(source: bytes) -> bool:
    """A platform's `register()` returns a class's name. It is only read: importing vLLM picks one."""
    try:
        functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    except SyntaxError:
        return False
    returned = (
        node.value
        for function in functions
        if function.name == "register"
        for node in ast.walk(function)
        if isinstance(node, ast.Return)
    )
    return any(value is not None and ast.unparse(value) != "None" for value in returned)
