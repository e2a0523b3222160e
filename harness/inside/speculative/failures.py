"""What an exception means in this worker, where kernels are interpreted and a plugin may be to blame."""

from __future__ import annotations

import dataclasses
import inspect
import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from vllm_harness.inside.errors import outcome_of, vllm_path
from vllm_harness.inside.statements import without_values
from vllm_harness.kernels.interpreter import NotInterpretable, OutOfBounds
from vllm_harness.records.outcome import ErrorSite, Outcome

_NEEDS_A_GPU = re.compile(
    r"'_OpNamespace' '_\w+' object has no attribute '\w+'|no NVIDIA driver|'CPU' backend"
)


def _short_path(file: str) -> str:
    return vllm_path(file) or Path(file).name


def place_of(kind: type) -> str:
    """A finding's `where`, for a class that may come from a plugin."""
    return f"{_short_path(inspect.getfile(kind))}:{kind.__name__}"


def failure(error: Exception, stage: str, plugins: Sequence[ModuleType]) -> Outcome:
    if isinstance(error, OutOfBounds):
        access = f"{error.access} outside `{error.argument}`"
        site = ErrorSite("OutOfBounds", _short_path(error.file), error.function, error.line, template=access)
        return Outcome("crashed", stage, f"{access}, {error.detail}", site)
    if isinstance(error, NotInterpretable):
        return Outcome("unsupported", stage, f"a kernel needs a GPU: {without_values(str(error))}")
    if missing := _NEEDS_A_GPU.search(str(error)):
        return Outcome("unsupported", stage, f"the case needs a compiled operation or a GPU: {missing[0]}")
    outcome = outcome_of(error, stage)
    if outcome.error is None or outcome.verdict == "unsupported":
        return outcome
    roots = tuple(getattr(plugin, "__path__", [plugin.__file__])[0] for plugin in plugins)
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        code = frame.f_code
        if vllm_path(code.co_filename):
            break
        if code.co_filename.startswith(roots):
            file, function = _short_path(code.co_filename), code.co_qualname
            site = dataclasses.replace(outcome.error, file=file, function=function, line=line)
            return dataclasses.replace(outcome, error=site)
    return outcome
