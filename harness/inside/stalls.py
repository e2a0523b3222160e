"""Finds the condition on which a stalled scheduler passes a request over. That tells hangs apart."""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

_SCHEDULING = "/vllm/v1/core/"


def why_nothing_runs(step: Callable[[], object]) -> str:
    """Take one more step. Return the test of the last `if` under which `schedule` gave up on a request.

    Where a function that it called had just answered None or False, that one's test follows.
    """
    held, declined = "", ""

    def follow(frame: FrameType, event: str, _argument: Any) -> Any:
        nonlocal held, declined
        if _SCHEDULING not in frame.f_code.co_filename:
            return None
        if event == "line" and (way_out := _ways_out(frame.f_code.co_filename).get(frame.f_lineno)):
            leaves_a_loop, test = way_out
            if leaves_a_loop and frame.f_code.co_name.lstrip("_").startswith("schedule"):
                held, declined = f"{test}, after {declined}" if declined else test, ""
            elif not leaves_a_loop and frame.f_code.co_name.startswith(("allocate", "can_")):
                declined = test
        return follow

    before = sys.gettrace()
    sys.settrace(follow)
    try:
        step()
    finally:
        sys.settrace(before)
    return held or "no condition of the scheduler's"


@functools.cache
def _ways_out(path: str) -> dict[int, tuple[bool, str]]:
    """For the line of each `break`, `continue` and empty-handed `return`: which it is, and its `if`."""
    ways = {}
    for branch in ast.walk(ast.parse(Path(path).read_bytes())):
        if not isinstance(branch, ast.If):
            continue
        for node in (*branch.body, *branch.orelse):
            match node:
                case ast.Break() | ast.Continue() | ast.Return(value=ast.Constant(value=None | False)):
                    ways[node.lineno] = not isinstance(node, ast.Return), ast.unparse(branch.test)[:300]
    return ways
