"""Cuts a definition of ours down to what one case needs, for a script that someone has to read."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator
from typing import Any

_THE_CASE = ("case", "batch.case", "self.case")
_COMPARISONS: dict[type, Callable[[Any, Any], object]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Gt: operator.gt,
    ast.In: lambda item, among: item in among,
}


def bound_by(statement: ast.stmt) -> Iterator[tuple[str, ast.stmt]]:
    """Yield each name that a statement binds, with the statement. An import is cut down to that one name."""
    match statement:
        case ast.Import(names=aliases):
            yield from ((item.asname or item.name, ast.Import([item])) for item in aliases)
        case ast.ImportFrom(module=module, names=aliases):
            yield from ((item.asname or item.name, ast.ImportFrom(module, [item], 0)) for item in aliases)
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
            yield name, statement
        case ast.Assign(targets=[target]):
            yield from ((node.id, statement) for node in ast.walk(target) if isinstance(node, ast.Name))


class Trimmer(ast.NodeTransformer):
    """Drops docstrings, annotations, methods that are not in `attributes`, and branches that `case` skips."""

    def __init__(self, attributes: set[str], case: object) -> None:
        self._attributes, self._case = attributes, case

    def _value(self, node: ast.expr) -> Any:
        """Return what an expression says of the case's fields. Raise LookupError if it needs more."""
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Tuple(elts=items):
                return tuple(map(self._value, items))
            case ast.Attribute(value=owner, attr=name) if ast.unparse(owner) in _THE_CASE:
                return getattr(self._case, name)
            case ast.BoolOp(op=ast.And(), values=parts):
                return all(map(self._value, parts))
            case ast.Compare(left=left, ops=[sign], comparators=[right]):
                return _COMPARISONS[type(sign)](self._value(left), self._value(right))
            case ast.Call(
                func=ast.Attribute(value=text, attr="startswith" | "endswith" as test), args=[part]
            ):
                return getattr(self._value(text), test)(self._value(part))
        raise LookupError

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        try:
            return self._block(node.body if self._value(node.test) else node.orelse)
        except LookupError:
            return self._with_body(node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        try:
            return self.visit(node.body if self._value(node.test) else node.orelse)
        except LookupError:
            return self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        return self._with_body(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self._with_body(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        node.body = list(filter(self._is_read, node.body))
        return self._with_body(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.annotation = ast.Name("object")
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        self.generic_visit(block := ast.Module(statements, []))
        return block.body

    def _with_body(self, node: ast.If | ast.For | ast.FunctionDef | ast.ClassDef) -> ast.AST:
        """Trim a compound statement. Its body ends at the first return, and is never empty."""
        self.generic_visit(node)
        ends = [at for at, statement in enumerate(node.body, 1) if isinstance(statement, ast.Return)]
        node.body = node.body[: min(ends, default=None)] or [ast.Pass()]
        return node

    def _is_read(self, member: ast.stmt) -> bool:
        names = [] if isinstance(member, ast.AnnAssign) else [name for name, _ in bound_by(member)]
        return not names or any(name.startswith("__") or name in self._attributes for name in names)
