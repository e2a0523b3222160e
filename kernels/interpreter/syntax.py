"""Rewrites a kernel so that Python's syntax means what it means to Triton's compiler."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import TypeAlias

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic

from vllm_harness.kernels.interpreter.errors import DivergentBranch
from vllm_harness.kernels.interpreter.memory import KERNEL_CODE
from vllm_harness.kernels.interpreter.replay import SEMANTIC, replayed
from vllm_harness.kernels.interpreter.values import Handle, numbers_of, numpy_dtype, tensor_class
from vllm_harness.kernels.rewriting import REWRITES

Bound: TypeAlias = int | tl.constexpr | tl.tensor


@replayed
def _to_tensor(value: object, _semantic: TritonSemantic) -> tl.tensor:
    return _semantic.to_tensor(value)


def _assigned(value: object) -> object:
    """A number that is assigned to a name stops being a constant, and takes a 32-bit type if it fits one."""
    if isinstance(value, tl.tensor):
        return value
    value = value.value if isinstance(value, tl.constexpr) else value
    return _to_tensor(value) if isinstance(value, int | float) else value


def _unpacked(values: Iterable[object]) -> tuple[object, ...]:
    return tuple([_assigned(value) for value in values])


def _truth(value: object) -> object:
    if not isinstance(value, tl.tensor):
        return value
    if value.handle.data.size != 1:
        raise DivergentBranch("the truth of a block of values is ambiguous")
    return numbers_of(value.handle).item()


def _negated(value: object) -> object:
    return value.__not__() if isinstance(value, tl.tensor) else not value


def _connective(method: str, decisive: bool) -> Callable[..., object]:
    """`and` and `or` work lane by lane on tensors; only a constant cuts them short."""

    def connect(*operands: Callable[[], object]) -> object:
        tensors = []
        for operand in operands:
            value = operand()
            if isinstance(value, tl.tensor):
                tensors.append(value)
            elif bool(value) is decisive:
                return value
        return (
            functools.reduce(lambda left, right: getattr(left, method)(right), tensors) if tensors else value
        )

    return connect


def _extreme(of_constants: Callable[..., object], name: str) -> Callable[..., object]:
    def extreme(*operands: object, **options: object) -> object:
        if not any(isinstance(operand, tl.tensor) for operand in operands):
            return of_constants(*operands)
        return functools.reduce(functools.partial(getattr(tl, name), **options), operands)

    return extreme


def _bounds(arg1: Bound, arg2: Bound | None, step: Bound | None) -> tuple[Bound, Bound, Bound]:
    return (
        (0, arg1, 1 if step is None else step) if arg2 is None else (arg1, arg2, 1 if step is None else step)
    )


def dynamic_range(
    arg1: Bound, arg2: Bound | None = None, step: Bound | None = None, *_hints: object, **_named: object
) -> Iterator[tl.tensor]:
    """The counter is a tensor of the bounds' type, so arithmetic on it wraps and truncates as on a GPU."""
    bounds: tuple[tl.tensor, ...] = _unpacked(_bounds(arg1, arg2, step))
    dtype = functools.reduce(SEMANTIC.integer_promote_impl, [bound.dtype for bound in bounds])
    counter, stored = tensor_class(dtype), numpy_dtype(dtype)
    for value in range(*[bound.handle.data.item() for bound in bounds]):
        yield counter(Handle(np.array([value], stored), dtype))


def static_range(arg1: Bound, arg2: Bound | None = None, step: Bound | None = None) -> range:
    return range(*_bounds(arg1, arg2, step))


_HELPERS = {
    "_tl_assigned": _assigned,
    "_tl_unpacked": _unpacked,
    "_tl_truth": _truth,
    "_tl_not": _negated,
    "_tl_and": _connective("logical_and", decisive=False),
    "_tl_or": _connective("logical_or", decisive=True),
}
_BUILTINS = {"range": dynamic_range, "min": _extreme(min, "minimum"), "max": _extreme(max, "maximum")}


def _call(helper: str, *operands: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(helper, ast.Load()), list(operands), []), operands[0])


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._declared_constant: set[str] = set()

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        target = node.targets[0]
        names = {name.id for name in ast.walk(target) if isinstance(name, ast.Name)}
        if not names & self._declared_constant:
            node.value = _call(
                "_tl_unpacked" if isinstance(target, ast.Tuple) else "_tl_assigned", node.value
            )
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        self.generic_visit(node)
        if "constexpr" in ast.unparse(node.annotation):
            self._declared_constant.add(ast.unparse(node.target))
        elif node.value is not None:
            node.value = _call("_tl_assigned", node.value)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        delayed = [ast.copy_location(ast.Lambda(_parameters(), value), value) for value in node.values]
        return _call("_tl_and" if isinstance(node.op, ast.And) else "_tl_or", *delayed)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("_tl_not", node.operand) if isinstance(node.op, ast.Not) else node

    def _visit_branch(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _call("_tl_truth", node.test)
        return node

    visit_If = visit_IfExp = visit_While = _visit_branch


@functools.cache
def interpretable(function: FunctionType) -> Callable[..., object]:
    """The function, rewritten, with its own file name, line numbers, globals and defaults."""
    lines, first_line = inspect.getsourcelines(function)
    module = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first_line - 1)
    definition = module.body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.decorator_list, definition.returns = [], None
    definition.args = _parameters(*(parameter.arg for parameter in definition.args.args))
    _Rewriter().visit(definition)
    for rewrite in REWRITES:
        rewrite(function.__code__.co_filename, definition)

    # The helpers arrive as the variables of an enclosing function, which leaves the module's globals alone.
    scope = _HELPERS | {name: value for name, value in _BUILTINS.items() if name not in function.__globals__}
    scope |= inspect.getclosurevars(function).nonlocals
    module = ast.parse(f"def enclose({', '.join(scope)}): return {definition.name}")
    assert isinstance(module.body[0], ast.FunctionDef)
    module.body[0].body.insert(0, definition)
    made: dict[str, Callable[..., FunctionType]] = {}
    exec(
        compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec"),
        function.__globals__,
        made,
    )
    rewritten = made["enclose"](**scope)
    rewritten.__code__ = rewritten.__code__.replace(co_qualname=function.__qualname__)
    rewritten.__defaults__ = function.__defaults__
    KERNEL_CODE.add(rewritten.__code__)
    return rewritten
