"""torch.compile. Dynamo and vLLM's passes are real where they are wanted; Inductor's code generation never is."""

from __future__ import annotations

import functools
from typing import Any

import torch

from vllm_harness.inside.gpu.patching import replace


class _Uncompiled:
    """What vLLM needs of a compiled function, done by the function itself."""

    def __init__(self, function: Any, **_: Any) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def aot_compile(self, _inputs: Any) -> Any:
        unbound = functools.partial(self._function.__func__)
        vars(unbound)["save_compiled_function"] = lambda path: open(path, "w").close()  # noqa: PTH123
        return unbound


def skip_tracing() -> None:
    """Models then run as they are written, and nothing is cut into pieces."""
    torch.compiler.set_stance("force_eager")
    compile_ = torch.compile
    replace(
        torch,
        "compile",
        lambda model=None, **named: (
            _Uncompiled(model) if hasattr(model, "__self__") else compile_(model, **named)
        ),
    )
