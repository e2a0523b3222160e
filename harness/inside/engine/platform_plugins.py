"""Offers platforms to vLLM as an installed package would, through its platform entry points."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator
from typing import Any

from vllm_harness.gpu.patching import after_import, replace
from vllm_harness.inside.plugins import import_user_module, source_of

_GROUP = "vllm.platform_plugins"
_SIMULATED = {"out-of-tree": "PlainPlatform", "out-of-tree-pcp": "ContextParallelPlatform"}


def offer_platforms(platform: str, plugins: list[str]) -> set[str]:
    """Returns a set that fills with the plugins that named a platform when vLLM asked them."""
    platforms: set[str] = set()

    def ask(name: str, register: Callable[[], Any]) -> str | None:
        if isinstance(answer := register(), str):
            platforms.add(name)
            return answer
        return None

    offers: dict[str, Callable[[], Any]] = {
        name: functools.partial(ask, name, import_user_module(name).register)
        for name in plugins
        if _may_register_platform(source_of(name))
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
    return platforms


def _may_register_platform(source: bytes) -> bool:
    """A platform's `register()` returns a class's name. It is only read: importing vLLM picks one."""
    try:
        functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    except SyntaxError:
        return False
    returned = (value for item in functions if item.name == "register" for value in _returned(item))
    return any(not isinstance(value, ast.Constant) or isinstance(value.value, str) for value in returned)


def _returned(scope: ast.AST) -> Iterator[ast.expr]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.Return) and node.value:
            yield node.value
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _returned(node)
