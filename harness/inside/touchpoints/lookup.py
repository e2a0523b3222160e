"""Finds a name in vLLM's source, through its imports and base classes. It imports nothing."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_harness.inside.statements import blocks_of

# What a module, class or function defines. A name leads to its own scope, or to the dotted name that it
# imports. The key _BASES has a class's bases, or the modules from which a module imports `*`.
Scope = dict[str, Any]
_BASES = "*"
_MOST_STEPS = 20  # through imports, which may go round in a circle
_OWN_CODE = hashlib.sha256(Path(__file__).read_bytes()).digest()


class Source:
    """The `vllm` package in `package`. Parsing it takes seconds, so each file's names are kept in `cache`."""

    def __init__(self, package: Path, cache: Path | None = None) -> None:
        self._root, self._cache = package.parent, cache
        self._module = functools.cache(self._read_module)

    def has(self, module: str, path: str) -> bool:
        """Whether `path` is in the module. A file that does not parse is left for the cases to report."""
        try:
            return self._find(module, re.findall(r"\w+", path), 0)
        except SyntaxError:
            return True

    def _find(self, module: str, names: list[str], steps: int) -> bool:
        if steps > _MOST_STEPS or (scope := self._module(module)) is None:
            return False
        if not names or self._within(module, scope, names, steps):
            return True
        return self._find(f"{module}.{names[0]}", names[1:], steps)

    def _within(self, module: str, scope: Scope, names: list[str], steps: int) -> bool:
        if not names:
            return True
        inner = scope.get(names[0])
        if isinstance(inner, dict):
            return self._within(module, inner, names[1:], steps)
        if isinstance(inner, str):  # what another library has is not for this table to say
            return not inner.startswith("vllm.") or self._imported(inner, names[1:], steps + 1)
        return any(self._inherited(module, base, names, steps + 1) for base in scope.get(_BASES, ()))

    def _imported(self, dotted: str, names: list[str], steps: int) -> bool:
        if self._module(dotted) is not None:
            return self._find(dotted, names, steps)
        module, _, name = dotted.rpartition(".")
        return self._find(module, [name, *names], steps)

    def _inherited(self, module: str, base: str, names: list[str], steps: int) -> bool:
        if base.startswith("vllm."):
            return self._imported(base, names, steps)
        origin = (self._module(module) or {}).get(base.partition(".")[0])
        is_vllms = isinstance(origin, dict) or str(origin).startswith("vllm.")
        return is_vllms and self._find(module, [*base.split("."), *names], steps)

    def _read_module(self, module: str) -> Scope | None:
        stem = self._root.joinpath(*module.split("."))
        file = next(filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py"))), None)
        if file is None:
            return {} if stem.is_dir() else None
        source, package = file.read_bytes(), module if file.stem == "__init__" else module.rpartition(".")[0]
        key = hashlib.sha256(_OWN_CODE + package.encode() + source).hexdigest()[:32]
        if self._cache:
            with contextlib.suppress(OSError, ValueError):
                return dict(json.loads((self._cache / key).read_bytes()))
        scope = _scope_of(ast.parse(source, file).body, package)
        if self._cache:
            with contextlib.suppress(OSError):
                (partial := self._cache / f"{key}.{os.getpid()}").write_text(json.dumps(scope))
                partial.replace(self._cache / key)
        return scope


def _scope_of(body: list[ast.stmt], package: str) -> Scope:
    scope: Scope = {_BASES: []}
    for node in _statements(body):
        if isinstance(node, ast.ClassDef):
            bases = [ast.unparse(base).partition("[")[0] for base in node.bases]
            scope[node.name] = _set_on_self(node) | _scope_of(node.body, package) | {_BASES: bases}
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            scope[node.name] = {item.arg: {} for item in ast.walk(node.args) if isinstance(item, ast.arg)}
        elif isinstance(node, ast.Import):
            scope |= {item.asname or item.name.partition(".")[0]: item.name for item in node.names}
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            origin = ".".join(filter(None, (above, node.module)))
            scope[_BASES] += [origin for item in node.names if item.name == "*"]
            scope |= {
                item.asname or item.name: f"{origin}.{item.name}" for item in node.names if item.name != "*"
            }
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            stored = (item for item in ast.walk(node) if isinstance(item, ast.Name))
            scope = {item.id: {} for item in stored if isinstance(item.ctx, ast.Store)} | scope
    return scope


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Also those under `if`, `try` and `with`."""
    for node in body:
        yield node
        if not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from (inner for block in blocks_of(node) for inner in _statements(block))


def _set_on_self(owner: ast.ClassDef) -> Scope:
    stored = (
        node
        for node in ast.walk(owner)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    )
    return {node.attr: {} for node in stored if isinstance(node.value, ast.Name) and node.value.id == "self"}
