"""Mechanical one-token changes to the Triton functions of a file."""

import ast
import itertools
import re
from dataclasses import dataclass

COMPARISONS = {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">", ast.Eq: "!=", ast.NotEq: "=="}
# Code for other hardware, for features that no caller on CUDA uses, and for kernels that have no adapter.
ELSEWHERE = re.compile(
    r"USE_TD|_td$|_ALIGN\b|ALIGNED_8|INTERLEAVED_V|DMODEL_TAIL|QSPLIT|_qsplit$|HAS_REAL|QQ_BIAS|qq_bias|"
    r"KEY0|flash_diffkv$"
)


@dataclass(frozen=True)
class Mutant:
    file: str
    kind: str
    line: int
    start: int  # of the replaced text, in the file's UTF-8
    end: int
    replacement: str

    def apply(self, source):
        data = source.encode()
        return (data[: self.start] + self.replacement.encode() + data[self.end :]).decode()

    def describe(self, source):
        before = " ".join(source.encode()[self.start : self.end].decode().split())
        return f"{self.file.rpartition('/')[2]}:{self.line} {self.kind}: `{before}` to `{self.replacement}`"


def spans_in(source):
    """Gives a node's start and end in the file's UTF-8."""
    starts = [0, *itertools.accumulate(map(len, source.encode().splitlines(keepends=True)))]

    def span(node):
        return starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset

    return span


def mutants_of(file, source):
    span = spans_in(source)
    for function in ast.walk(ast.parse(source)):
        is_kernel = isinstance(function, ast.FunctionDef) and "triton.jit" in str(
            [ast.unparse(decorator) for decorator in function.decorator_list]
        )
        if is_kernel and not ELSEWHERE.search(function.name):
            strides = [argument.arg for argument in function.args.args if "stride" in argument.arg]
            for node in _live_nodes(function.body):
                for kind, target, replacement in _changes(node, strides):
                    yield Mutant(file, kind, target.lineno, *span(target), replacement)


def _live_nodes(nodes):
    for node in nodes:
        if isinstance(node, ast.If) and ELSEWHERE.search(ast.unparse(node.test)):
            yield from _live_nodes(node.orelse)
        elif not (isinstance(node, ast.AnnAssign) and "constexpr" in ast.unparse(node.annotation)):
            yield node
            yield from _live_nodes(ast.iter_child_nodes(node))


def _changes(node, strides):
    if isinstance(node, ast.Compare) and (operator := COMPARISONS.get(type(node.ops[0]))):
        left, right = (ast.unparse(side) for side in (node.left, node.comparators[0]))
        yield "comparison", node, f"({left}) {operator} ({right})"
    elif (
        isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Add | ast.Sub)
        and ast.unparse(node.right) == "1"
    ):
        yield from (("off by one", node.right, number) for number in "02")
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd):
        yield from (("dropped mask", side, "True") for side in (node.left, node.right))
    elif isinstance(node, ast.keyword) and node.arg == "mask" and not isinstance(node.value, ast.BinOp):
        yield "dropped mask", node.value, "True"
    elif isinstance(node, ast.Name) and node.id in strides and len(strides) > 1:
        index = strides.index(node.id)
        yield "swapped stride", node, strides[index + 1 if index + 1 < len(strides) else index - 1]
