"""Whether a target has what a check needs, found by looking at its source."""

from __future__ import annotations

import ast

from vllm_harness.suites.golden.format import Check
from vllm_harness.targets.target import Target


def missing_feature(target: Target, check: Check) -> str | None:
    return next((feature for feature in check.needs if not _has(target, feature)), None)


def should_apply(target: Target, check: Check) -> bool:
    """Whether the release that the target comes from has what the check needs, so that its lack is a loss."""
    if target.base:
        return missing_feature(target.base, check) is None
    return target.is_at_least(check.since)


def _has(target: Target, feature: str) -> bool:
    file, _, symbol = feature.partition(":")
    path = target.package.parent / file
    if not symbol or not path.is_file():
        return path.exists()
    try:
        scope: ast.AST | None = ast.parse(path.read_bytes())
    except SyntaxError:
        return True  # running the check will show what is wrong with the file
    for name in symbol.split("."):
        scope = scope and next((node for node in ast.walk(scope) if _defines(node, name)), None)
    return scope is not None


def _defines(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        return node.name == name
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name
