"""Lets a worker add to each kernel's definition before the interpreter compiles it."""

from __future__ import annotations

import ast
from collections.abc import Callable

# Each gets the kernel's file and its definition, which has that file's line numbers.
REWRITES: list[Callable[[str, ast.FunctionDef], None]] = []
