"""Which statements of the scheduler a trace runs. A store before each costs far less than a tracer would."""

from __future__ import annotations

import ast
import importlib
from pathlib import Path

from vllm_harness.inside.engine.asserts import swap_code
from vllm_harness.inside.probes import parsed
from vllm_harness.inside.statements import blocks_of
from vllm_harness.records.facts.scheduler import Lines

COUNTED = (
    "sched.scheduler",
    "sched.async_scheduler",
    "block_pool",
    "kv_cache_manager",
    "kv_cache_coordinator",
    "single_type_kv_cache_manager",
    "encoder_cache_manager",
)
_MARKS = "_harness_lines_run"
_AS_DIGITS = bytes.maketrans(b"\0\1", b"01")


class Coverage:
    def __init__(self, modules: tuple[str, ...] = COUNTED) -> None:
        self._files: dict[str, tuple[str, bytearray]] = {}
        for name in (f"vllm.v1.core.{module}" for module in modules):
            module = importlib.import_module(name)
            source = Path(path := str(module.__file__)).read_bytes()
            tree, statements = parsed(path), bytearray(source.count(b"\n") + 2)
            _mark(tree.body, statements, in_function=False)
            vars(module)[_MARKS] = marks = bytearray(len(statements))
            swap_code(module, compile(tree, path, "exec", dont_inherit=True))
            self._files[f"{name.replace('.', '/')}.py"] = _bits(statements), marks

    def clear(self) -> None:
        for _, marks in self._files.values():
            marks[:] = bytes(len(marks))

    def lines(self) -> dict[str, Lines]:
        return {
            file: Lines(statements=every, run=_bits(marks)) for file, (every, marks) in self._files.items()
        }


def _bits(marks: bytearray) -> str:
    return f"{int(marks.translate(_AS_DIGITS)[::-1], 2):x}"


def _mark(body: list[ast.stmt], statements: bytearray, *, in_function: bool) -> None:
    marked: list[ast.stmt] = []
    for node in body:
        for block in blocks_of(node):
            _mark(block, statements, in_function=in_function or isinstance(node, ast.FunctionDef))
        is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if in_function and not is_text:
            statements[node.lineno] = 1
            store = ast.parse(f"{_MARKS}[{node.lineno}] = 1").body[0]
            for part in ast.walk(store):
                ast.copy_location(part, node)
            marked.append(store)
        marked.append(node)
    body[:] = marked
