"""Records which of vLLM's code runs, through calls that are compiled into it as it is imported.

Unlike a tracer, this needs nothing of the interpreter, costs little, and holds in every thread and fork.
"""

from __future__ import annotations

import _imp
import array
import ast
import builtins
import contextlib
import functools
import hashlib
import importlib.util
import json
import marshal
import os
import zlib
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from vllm_harness.gpu.errors import passes_on
from vllm_harness.inside import places
from vllm_harness.inside.errors import vllm_folder
from vllm_harness.inside.places import Outline, Statement
from vllm_harness.inside.statements import blocks_of
from vllm_harness.kernels.rewriting import REWRITES
from vllm_harness.records import probes
from vllm_harness.records.probes import ARRAY_TYPE, LINE, MODULE, kind_of, probe_number

_NAME = "_vllm_harness_probe"
_LONGEST_LOG = 4 << 20
_seen: set[int] = set()
_log = -1  # a file, so that it has what ran in other ranks, and in a child that died
_taken = 0
_instrumenter: _Instrumenter | None = None


def _probe(number: int) -> None:
    if number not in _seen:
        _seen.add(number)
        os.write(_log, number.to_bytes(8, "little"))


# Dynamo then calls it while it traces, and leaves it out of the graph.
vars(_probe)["_dynamo_marked_constant"] = True


def install(launch: dict[str, Any], log: str) -> None:
    """Compile probes into vLLM's modules from now on."""
    global _instrumenter
    log_to(log)
    vars(builtins)[_NAME] = _probe
    _instrumenter = _Instrumenter(launch)
    _instrumenter.install()


def log_to(path: str) -> None:
    global _log, _taken
    _log, _taken = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND), 0


def taken() -> set[int]:
    """Return the probes that have run since the last call, in any process with this log."""
    return set(_take_log()) if _instrumenter else set()


def begin_case() -> None:
    _seen.clear()


def parsed(path: str) -> ast.Module:
    """For whoever compiles a file again: without its probes, cases would seem never to enter it."""
    source = Path(path).read_bytes()
    return _instrumenter.tree(path, source) if _instrumenter else ast.parse(source, path)


class Recorder:
    """In the worker itself. A case is also charged with what it may have found ready in its process."""

    def __init__(self, launch: dict[str, Any]) -> None:
        install(launch, "probes")
        self._in_worker: set[int] = set()
        self._in_child: set[int] = set()
        self._is_first = True
        self._told: set[int] | None = None

    def child_forked(self) -> None:
        self._in_worker.update(_take_log())
        self._in_child, self._is_first = set(self._in_worker), True

    def controller_left(self) -> None:
        self._told = None

    def added_to(self, reply: bytes) -> bytes:
        own = _take_log()
        recorded = {"own": own.tobytes().hex()}
        if self._told is not self._in_child:
            if self._told != self._in_child:
                recorded["carried"] = array.array(ARRAY_TYPE, self._in_child).tobytes().hex()
            self._told = self._in_child
        # A child's first case builds what the later ones share, and any case may import.
        if lasting := own if self._is_first else [item for item in own if kind_of(item) == MODULE]:
            self._in_child = self._in_child.union(item for item in lasting if kind_of(item) != LINE)
        self._is_first = False
        return b'%s, "%s": %s}\n' % (reply[:-2], probes.FACT.encode(), json.dumps(recorded).encode())


def _take_log() -> array.array[int]:
    global _taken
    data = os.pread(_log, os.fstat(_log).st_size - _taken, _taken)
    _taken += len(data)
    if _taken > _LONGEST_LOG:  # not each time: truncating costs a tenth of a quick case
        os.ftruncate(_log, _taken := 0)
    return array.array(ARRAY_TYPE, data)


class _Instrumenter:
    def __init__(self, launch: dict[str, Any]) -> None:
        self._lines = {file: frozenset(lines) for file, lines in launch["lines"]}
        self._everywhere, self._cache = launch["everywhere"], Path(launch["cache"])
        self._root = f"{vllm_folder()}/"
        sources = (Path(file or "").read_bytes() for file in (__file__, places.__file__, probes.__file__))
        self._version = hashlib.sha256(importlib.util.MAGIC_NUMBER + b"".join(sources)).hexdigest()

    def install(self) -> None:
        plain = SourceFileLoader.get_code

        @passes_on
        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            if file := self._probed_file(loader.path):
                with contextlib.suppress(SyntaxError, ValueError):  # Python's own loader says what is wrong
                    return self._code(file, loader.path)
            return plain(loader, name)

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
        REWRITES.append(self._add_to_kernel)

    def tree(self, path: str, source: bytes) -> ast.Module:
        if file := self._probed_file(path):
            return _with_probes(Outline(file, source), self._lines.get(file, frozenset()))
        return ast.parse(source, path)

    def _probed_file(self, path: str) -> str | None:
        file = f"vllm/{path.removeprefix(self._root)}"
        return file if path.startswith(self._root) and (self._everywhere or file in self._lines) else None

    def _code(self, file: str, path: str) -> CodeType:
        source, lines = Path(path).read_bytes(), self._lines.get(file, frozenset())
        key = hashlib.sha256(f"{self._version} {file} {sorted(lines)}".encode() + source).hexdigest()
        stored = self._cache / key[:32]
        try:
            code: CodeType = marshal.loads(zlib.decompress(stored.read_bytes()))
        except (OSError, zlib.error):
            code = compile(self.tree(path, source), path, "exec", dont_inherit=True)
            with contextlib.suppress(OSError):
                partial = stored.with_suffix(f".{os.getpid()}")
                partial.write_bytes(zlib.compress(marshal.dumps(code), 1))
                partial.replace(stored)
        _imp._fix_co_filename(code, path)  # type: ignore[attr-defined]
        return code

    def _add_to_kernel(self, path: str, definition: ast.FunctionDef) -> None:
        if not (file := self._probed_file(path)):
            return
        lines = self._lines.get(file, frozenset())
        heads = (item for item in _outline(file, path).statements if item.line == definition.lineno)
        wanted = [(definition.body, 0, head.place.number) for head in heads]
        if definition.lineno in lines:
            wanted.append((definition.body, 0, probe_number(file, definition.lineno, LINE)))
        blocks = (
            block for node in ast.walk(definition) if isinstance(node, ast.stmt) for block in blocks_of(node)
        )
        wanted += [
            (block, index, probe_number(file, node.lineno, LINE))
            for block in blocks
            for index, node in enumerate(block)
            if node.lineno in lines
        ]
        _insert(wanted)


@functools.cache
def _outline(file: str, path: str) -> Outline:
    return Outline(file, Path(path).read_bytes())


def _with_probes(outline: Outline, lines: frozenset[int]) -> ast.Module:
    entries = ((place.block, place.index, place.number) for place in outline.places if not place.is_kernel)
    changed = (item for item in outline.statements if item.line in lines and not item.place.is_kernel)
    _insert([*entries, *map(_line_probe, changed)])
    return outline.tree


def _line_probe(statement: Statement) -> tuple[list[ast.stmt], int, int]:
    return statement.block, statement.index, probe_number(statement.place.file, statement.line, LINE)


def _insert(wanted: Iterable[tuple[list[ast.stmt], int, int]]) -> None:
    """Each is a block, an index in it, and a number. A probe takes its neighbour's line, so none moves."""
    for block, index, number in sorted(wanted, key=lambda item: -item[1]):
        line = block[min(index, len(block) - 1)].lineno if block else 1
        at: dict[str, Any] = {"lineno": line, "end_lineno": line, "col_offset": 0, "end_col_offset": 0}
        call = ast.Call(ast.Name(_NAME, ast.Load(), **at), [ast.Constant(number, **at)], [], **at)
        block.insert(index, ast.Expr(call, **at))
