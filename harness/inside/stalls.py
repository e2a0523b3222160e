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
_STEPS = 64  # more than a request of a trace takes from one preemption to the next


def why_nothing_runs(step: Callable[[], object]) -> str:
    """Take some more steps. Return the test of the first `if` under which `schedule` gave up on a request.

    A want of blocks shows at many places in turn, as requests preempt each other, so it has one name.
    """
    tests: list[str] = []
    lacks_blocks = False

    def follow(frame: FrameType, event: str, result: Any) -> Any:
        nonlocal lacks_blocks
        code = frame.f_code
        if _SCHEDULING not in code.co_filename:
            return None
        if code.co_name == "allocate_slots":
            lacks_blocks |= event == "return" and result is None
        elif "schedule" not in code.co_name:
            return None
        elif event == "line" and (test := _ways_out(code.co_filename).get(frame.f_lineno)):
            tests.append(test)
        return follow

    before = sys.gettrace()
    sys.settrace(follow)
    try:
        for _ in range(_STEPS):
            step()
    finally:
        sys.settrace(before)
    return "allocate_slots(...) is None" if lacks_blocks else next(iter(tests), "no test of the scheduler's")


@functools.cache
def _ways_out(path: str) -> dict[int, str]:
    """For the line of each `break` and `continue`, the test of its `if`."""
    return {
        node.lineno: ast.unparse(branch.test)[:300]
        for branch in ast.walk(ast.parse(Path(path).read_bytes()))
        if isinstance(branch, ast.If)
        for node in (*branch.body, *branch.orelse)
        if isinstance(node, ast.Break | ast.Continue)
    }
