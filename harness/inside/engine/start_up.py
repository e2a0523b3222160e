"""vLLM's own engine, worker and runner start up on the software GPU, with no weights."""

from __future__ import annotations

import contextlib
import gc
import signal
from collections.abc import Iterator
from typing import Any

from vllm_harness.inside.gpu.patching import replace, returning
from vllm_harness.inside.handler import Unsupported

_SIZES_CAPTURED = 5


class _EngineIsUp(BaseException):
    pass


def start_engine(config: Any, executor: type, load_format: str = "dummy") -> Any:
    """The engine core. It changes the process for good: call it once, in a child."""
    from vllm.v1.engine import core
    from vllm.v1.executor.abstract import Executor

    Executor.get_class(config)  # for its checks; the processes that it would start are simulated

    def passing_on_without_sockets(_process: Any, *_: Any, vllm_config: Any, **__: Any) -> None:
        raise _EngineIsUp(core.EngineCore(vllm_config, executor, False))

    for process in (core.EngineCoreProc, core.DPEngineCoreProc):
        replace(process, "__init__", passing_on_without_sockets)
    replace(signal, "signal", returning())  # vLLM's handlers would hide a kill from outside
    # vLLM collects garbage before it measures memory. That takes most of a start's time, and frees little.
    collect = gc.collect
    replace(gc, "collect", lambda *_: collect(1))
    try:
        with _loading(config, load_format):
            core.EngineCoreProc.run_engine_core(vllm_config=config)
    except _EngineIsUp as up:
        return up.args[0]
    raise Unsupported("the engine process ended without building an engine")


@contextlib.contextmanager
def _loading(config: Any, load_format: str) -> Iterator[None]:
    """The case's own values are put back, or an oracle would blame vLLM for overriding them."""
    loads = (config.load_config, getattr(config.speculative_config, "draft_load_config", None))
    asked = [(load, load.load_format, load.model_loader_extra_config) for load in loads if load is not None]
    for load, _, _ in asked:
        load.load_format, load.model_loader_extra_config = load_format, {}
    try:
        yield
    finally:
        for load, own_format, extra in asked:
            load.load_format, load.model_loader_extra_config = own_format, extra


def keep_configured_graph_mode(config: Any) -> None:
    """Takes the runner's first defence away, so that a golden can test the second one behind it."""
    compilation = config.compilation_config
    replace(type(compilation), "resolve_cudagraph_mode_and_sizes", returning(compilation.cudagraph_mode))


def sample_capture_sizes(config: Any) -> list[str]:
    """Keeps the smallest, the largest, and some between. Other batches are padded to the next that is kept."""
    compilation = config.compilation_config
    sizes = sorted(compilation.cudagraph_capture_sizes or ())
    if len(sizes) <= _SIZES_CAPTURED:
        return []
    uneven = next((size for size in sizes if size.bit_count() > 1), sizes[-2])
    compilation.cudagraph_capture_sizes = kept = sorted({sizes[0], sizes[3], uneven, sizes[-1]})
    return [f"graphs for {len(kept)} of {len(sizes)} batch sizes ({', '.join(map(str, kept))})"]
