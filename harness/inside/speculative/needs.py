"""Reads what a speculative method needs of its target model, from its config class and the model's source."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_harness.inside.models.sources import module_of, own_files, registered, text_of


def host_architecture(method: str, config_class: Any) -> str:
    """Return the architecture whose package holds the method's speculator, or whose code names the method."""
    modules = {name: module_of(entry) for name, entry in registered().items()}
    speculator = config_class.speculator_class or ""
    holding = (name for name, module in modules.items() if speculator.startswith(f"{module}."))
    naming = (
        name
        for name, module in modules.items()
        if any(f'"{method}"' in text_of(file) for file in own_files(module))
    )
    return next(holding, None) or next(naming, "")


def target_keys(config_class: Any, host: str) -> list[str]:
    """Return the keys that the class reads from the target's config.json, such as "drafter.block_size".

    A key that holds a table is followed into the host's source, which reads the rest of it.
    """
    classes = [item for item in config_class.__mro__ if vars(item).get("base_method")]
    files = {Path(inspect.getfile(item)) for item in classes}
    names = {item.__name__ for item in classes}
    bodies = [
        node
        for file in sorted(files)
        for node in ast.walk(ast.parse(text_of(file)))
        if isinstance(node, ast.ClassDef) and node.name in names
    ]
    keys = sorted({key for body in bodies for key in _read_from_target(body)})
    files.update(own_files(module_of(registered()[host])) if host else ())
    source = "".join(map(text_of, sorted(files)))
    return [path for key in keys for path in _paths_under(key, source)]


def _read_from_target(body: ast.ClassDef) -> Iterator[str]:
    """Yield each key that is read with no fallback, or whose presence is tested."""
    for node in ast.walk(body):
        match node:
            case ast.Attribute(value=owner, attr=key, ctx=ast.Load()) if _is_targets_config(owner):
                yield key
            case ast.Call(func=ast.Name(id="hasattr"), args=[owner, ast.Constant(value=str(key))]):
                yield from [key] * _is_targets_config(owner)


def _is_targets_config(node: ast.expr) -> bool:
    return bool(re.search(r"target\w*\.hf_(text_)?config$", ast.unparse(node)))


def _paths_under(key: str, source: str) -> list[str]:
    aliases = re.findall(rf"(\w+) = [\w.]*config\.{key}$", source, re.MULTILINE)
    inner = re.findall(rf"""\b(?:{"|".join([key, *aliases])})\[["'](\w+)["']\]""", source)
    return [f"{key}.{name}" for name in sorted(set(inner))] or [key]
