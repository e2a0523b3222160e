"""vLLM's own engine, worker and runner start up on the software GPU, with no weights."""

from __future__ import annotations

import contextlib
import functools
import gc
import signal
from collections.abc import Iterable, Iterator
from typing import Any

from vllm_harness.gpu.errors import Unsupported, passes_on
from vllm_harness.gpu.patching import after_import, replace, returning
from vllm_harness.inside.engine.ranks import Ranks
from vllm_harness.inside.engine.replicas import do_without_sockets

_SIZES_CAPTURED = 5
_CAPTURE_SIZES = (
    "cudagraph_capture_sizes",
    "prefill_cudagraph_capture_token_sizes",
    "decode_cudagraph_capture_request_sizes",
)
_GRAPH_LISTERS = (
    ("vllm.v1.worker.gpu.cudagraph_utils", "CudaGraphManager", "_init_candidates"),
    ("vllm.v1.cudagraph_dispatcher", "CudagraphDispatcher", "initialize_cudagraph_keys"),
)


class _EngineIsUp(BaseException):
    pass


def start_engine(config: Any, executor: type, load_format: str, ranks: Ranks) -> Any:
    """Return the core of this rank's replica. It changes the process for good: call it once, in a child."""
    from vllm.v1.engine import core
    from vllm.v1.executor.abstract import Executor

    Executor.get_class(config)  # for its checks; the processes that it would start are simulated

    start_replica = core.DPEngineCoreProc.__init__

    @passes_on
    def start_alone(_process: Any, *_: Any, vllm_config: Any, **__: Any) -> None:
        raise _EngineIsUp(core.EngineCore(vllm_config, executor, False))

    @passes_on
    def start_among_others(process: Any, *_: Any, vllm_config: Any, **__: Any) -> None:
        start_replica(process, vllm_config, True, "", executor, False)
        raise _EngineIsUp(process)

    if ranks.replicas > 1:
        do_without_sockets(core.DPEngineCoreProc, ranks.cores)
        replace(core.DPEngineCoreProc, "__init__", start_among_others)
    else:
        for process in (core.EngineCoreProc, core.DPEngineCoreProc):
            replace(process, "__init__", start_alone)
    on_node = ranks.own_replica % max(1, config.parallel_config.data_parallel_size_local)
    replace(signal, "signal", returning())  # vLLM's handlers would hide a kill from outside
    # vLLM collects garbage before it measures memory. That takes most of a start's time, and frees little.
    collect = gc.collect
    replace(gc, "collect", lambda *_: collect(1))
    try:
        with _loading(config, load_format):
            core.EngineCoreProc.run_engine_core(
                vllm_config=config, dp_rank=ranks.own_replica, local_dp_rank=on_node
            )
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


def sample_capture_sizes(sampled: list[str]) -> None:
    """Whatever lists the graphs to capture sees fewer sizes. Other batches are padded to the next."""

    def thin(name: str, method: str, module: Any) -> None:
        list_graphs = getattr(owner := getattr(module, name), method, None)

        @passes_on
        def list_fewer(lister: Any, *args: Any, **kwargs: Any) -> Any:
            compilation = lister.compilation_config
            whole = {key: sizes for key in _CAPTURE_SIZES if (sizes := getattr(compilation, key, None))}
            for key, sizes in whole.items():
                setattr(compilation, key, kept := _some_of(sorted(sizes), compilation.compile_sizes or ()))
                if len(kept) < len(sizes) and not sampled:
                    listed = ", ".join(map(str, kept))
                    sampled.append(f"graphs for {len(kept)} of {len(sizes)} batch sizes ({listed})")
            try:
                return list_graphs(lister, *args, **kwargs)  # type: ignore[misc]
            finally:
                vars(compilation).update(whole)

        replace(owner, method, list_fewer)

    for module, name, method in _GRAPH_LISTERS:
        after_import(module, functools.partial(thin, name, method))


def sample_warm_up_sizes(sampled: list[str]) -> None:
    """DeepGEMM is warmed up at a thousand batch sizes for each shape of weight, which takes minutes."""
    note = "DeepGEMM's warm-up for a few of its batch sizes"

    def thinned(list_sizes: Any) -> Any:
        @passes_on
        def list_fewer(*args: Any, **kwargs: Any) -> list[int]:
            sampled.extend({note} - set(sampled))
            return _some_of(list_sizes(*args, **kwargs), ())

        return list_fewer

    def thin(module: Any) -> None:
        for name in [name for name in vars(module) if name.endswith("_m_values")]:
            replace(module, name, thinned(getattr(module, name)))

    after_import("vllm.model_executor.warmup.deep_gemm_warmup", thin)


def _some_of(sizes: list[int], compiled: Iterable[int]) -> list[int]:
    """The smallest, the largest, and some between."""
    if len(sizes) <= _SIZES_CAPTURED:
        return sizes
    uneven = next((size for size in sizes if size.bit_count() > 1), sizes[-2])
    return sorted({sizes[0], sizes[3], uneven, sizes[-1], *set(compiled) & set(sizes)})
