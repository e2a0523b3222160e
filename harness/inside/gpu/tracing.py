"""torch.compile. Dynamo and vLLM's passes are real, if wanted; Inductor's code generation never is."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from vllm_harness.inside.gpu.device import DEVICE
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


def trace() -> None:
    """Each graph goes through Inductor's passes, and so vLLM's, and is then run operator by operator."""
    from torch._inductor import compile_fx, config

    os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"  # there is no generated code to store
    torch.compiler.config.force_disable_caches = True
    config.pattern_matcher = False  # Inductor's own patterns lead to operators that only it can generate
    config.compile_threads = 1
    replace(compile_fx, "_compile_fx_inner", passing_on_to_passes)
    DEVICE.not_run.add("Inductor's code generation")


def passing_on_to_passes(graph: Any, inputs: Any, **options: Any) -> Any:
    from torch._inductor import compile_fx
    from torch._inductor.virtualized import V

    compile_fx.view_to_reshape(graph)
    with torch.no_grad():
        fake_mode = compile_fx.fake_tensor_prop(graph, inputs)
    with V.set_fake_mode(fake_mode):
        compile_fx._recursive_post_grad_passes(graph, is_inference=options["is_inference"])
    graph.recompile()

    def passing_on_to_graph(arguments: list[Any]) -> Any:
        return graph(*arguments)

    vars(passing_on_to_graph)["_boxed_call"] = True
    return passing_on_to_graph
