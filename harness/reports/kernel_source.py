"""Cuts from the source of `vllm_harness.kernels` the part that one case needs."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterable, Iterator
from importlib import resources
from types import SimpleNamespace

from vllm_harness.strategies.kernel.case import KernelCase

_PACKAGE = "vllm_harness.kernels"


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def used_names(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables that the code reads, and the attributes, each as ".name"."""
    used = set()
    for node in _walk(nodes):
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            used.add(node.id if isinstance(node, ast.Name) else f".{node.attr}")
    return used


def _defined_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    targets = _walk(statement.targets) if isinstance(statement, ast.Assign) else ()
    return {node.id for node in targets if isinstance(node, ast.Name)}


class Cutter:
    """Gathers definitions, each after those it uses, without the branches that the case does not take."""

    def __init__(self, case: KernelCase) -> None:
        self._specialiser = _Specialiser(case)
        self._definitions: dict[tuple[str, int], ast.stmt] = {}  # by module and line
        self._imports: dict[str, str] = {}  # by the name that each one binds

    @property
    def definitions(self) -> list[ast.stmt]:
        return list(self._definitions.values())

    def specialised(self, source: str) -> list[ast.stmt]:
        return self._specialiser.block(ast.parse(source).body)

    def include(self, names: set[str], module: str) -> None:
        """Those of the names that the module, such as "adapters.decode", defines or takes from another."""
        source = (resources.files(_PACKAGE) / f"{module.replace('.', '/')}.py").read_text()
        for statement in ast.parse(source).body:
            if isinstance(statement, ast.Import):
                self._imports |= {alias.name: f"import {alias.name}" for alias in statement.names}
            elif isinstance(statement, ast.ImportFrom):
                self._follow(statement, names)
            elif (
                names & _defined_names(statement)
                and (key := (module, statement.lineno)) not in self._definitions
            ):
                self._definitions[key] = self._specialiser.visit(statement)
                self.include(used_names([self._definitions[key]]), module)
                self._definitions[key] = self._definitions.pop(key)

    def imports(self, names: set[str]) -> set[str]:
        return {line for name, line in (self._imports | self._specialiser.imports).items() if name in names}

    def _follow(self, statement: ast.ImportFrom, names: set[str]) -> None:
        origin, wanted = statement.module or "", names & {alias.name for alias in statement.names}
        if not origin.startswith(_PACKAGE):
            self._imports |= {name: f"from {origin} import {name}" for name in wanted}
        elif wanted:
            self.include(wanted, origin.removeprefix(f"{_PACKAGE}."))


class _Specialiser(ast.NodeTransformer):
    """Takes the branches that the case takes, and drops annotations, docstrings and checks of the target."""

    def __init__(self, case: KernelCase) -> None:
        holder = SimpleNamespace(case=case)
        self._scope = {"case": case, "batch": holder, "self": holder, "__builtins__": builtins}
        self.imports: dict[str, str] = {}

    def _decided(self, test: ast.expr) -> bool | None:
        """None if the test needs more than the case."""
        try:
            return bool(eval(ast.unparse(test), self._scope))
        except (NameError, AttributeError):
            return None

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        block: list[ast.stmt] = []
        for statement in statements:
            visited = self.visit(statement)
            block += visited if isinstance(visited, list) else [visited]
            if block and isinstance(block[-1], ast.Return):
                break
        return block

    def visit_If(self, node: ast.If) -> ast.If | list[ast.stmt]:
        if (taken := self._decided(node.test)) is not None:
            return self.block(node.body if taken else node.orelse)
        node.test, node.body, node.orelse = (
            self.visit(node.test),
            self.block(node.body),
            self.block(node.orelse),
        )
        return node if node.body else []

    def visit_IfExp(self, node: ast.IfExp) -> object:
        taken = self._decided(node.test)
        return self.generic_visit(node) if taken is None else self.visit(node.body if taken else node.orelse)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        node.returns, node.body = None, self.block(node.body) or [ast.Pass()]
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        node.body = self.block(node.body) or [ast.Pass()]
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.annotation = ast.Name("object", ast.Load())
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | list[ast.stmt]:
        is_check = isinstance(node.value, ast.Call) and ast.unparse(node.value.func) == "need"
        return [] if is_check or isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if ast.unparse(node.func) == "call":
            node.func = node.args.pop(0)
        elif (
            ast.unparse(node.func) == "find"
            and len(node.args) == 2
            and isinstance(node.args[1], ast.Constant)
        ):
            name, module = map(ast.literal_eval, node.args)
            self.imports[name] = f"from {module} import {name}"
            return ast.Name(name, ast.Load())
        return node
