"""torch.compile. Dynamo and vLLM's passes are real, if wanted; Inductor's code generation never is."""

from __future__ import annotations

import functools
import os
import warnings
from typing import Any

import torch

from vllm_harness.gpu.device import DEVICE
from vllm_harness.gpu.errors import passes_on
from vllm_harness.gpu.patching import after_import, replace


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
    """Send each graph through Inductor's passes, and so vLLM's, and then run it operator by operator."""
    os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"  # there is no generated code to store
    torch.compiler.config.force_disable_caches = True
    warnings.filterwarnings("ignore", ".* force disabled by torch.compiler.config")
    after_import("torch._inductor.compile_fx", _generate_no_code)


def _generate_no_code(compile_fx: Any) -> None:
    compile_fx.config.pattern_matcher = False  # its own patterns lead to operators that only it can generate
    compile_fx.config.compile_threads = 1
    replace(compile_fx, "_compile_fx_inner", _run_passes)


@passes_on
def _run_passes(graph: Any, inputs: Any, **options: Any) -> Any:
    from torch._inductor import compile_fx
    from torch._inductor.virtualized import V

    DEVICE.log.not_run.add("Inductor's code generation")
    is_partitioned = compile_fx.config.graph_partition and compile_fx.config.custom_should_partition_ops
    if is_partitioned and DEVICE.mode == "values":  # only generated code is cut, and put into CUDA graphs
        DEVICE.log.add_unsupported("Inductor's graph partitions")
    compile_fx.view_to_reshape(graph)
    with torch.no_grad():
        fake_mode = compile_fx.fake_tensor_prop(graph, inputs)
    with V.set_fake_mode(fake_mode):
        compile_fx._recursive_post_grad_passes(graph, is_inference=options["is_inference"])
    graph.recompile()

    @passes_on
    def run_graph(arguments: list[Any]) -> Any:
        return graph(*arguments)

    vars(run_graph)["_boxed_call"] = True
    return run_graph
