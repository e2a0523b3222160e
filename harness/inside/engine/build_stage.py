"""The `build` stage: vLLM's own engine, worker and runner start up, with no weights and no forward pass."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm_harness.inside.engine.cuda_runtime import simulate_cuda_runtime
from vllm_harness.inside.engine.device_queries import Node
from vllm_harness.inside.engine.device_tensors import simulate_gpu_tensors
from vllm_harness.inside.engine.device_work import simulate_device_work
from vllm_harness.inside.engine.forward_passes import skip_forward_passes
from vllm_harness.inside.engine.patching import replace, returning
from vllm_harness.inside.engine.pipeline import UNLIKE_STAGES, rests_on_other_stages
from vllm_harness.inside.engine.ranks import simulate_other_ranks
from vllm_harness.inside.engine.triton_launches import skip_triton_launches
from vllm_harness.inside.handler import Unsupported


@dataclass
class StartUp:
    """Filled in as the engine starts, so that a refused start still says what had been chosen."""

    executor: Any = None
    model_loaded: bool = False
    captured: list[str] = field(default_factory=list)  # the graph modes whose capture began

    @property
    def runner(self) -> Any:
        wrapper = getattr(self.executor, "driver_worker", None)
        worker = vars(wrapper).get("worker") if wrapper else None  # its `__getattr__` needs the worker
        return getattr(worker, "model_runner", None)


class _EngineIsUp(BaseException):
    pass


def start_engine(config: Any, node: Node, start_up: StartUp, *, graph_fallback: bool = True) -> None:
    """It changes the process for good: call it once, in a child."""
    from vllm.v1.engine import core
    from vllm.v1.executor.abstract import Executor

    Executor.get_class(config)  # for its checks; the processes that it would start are simulated
    simulate_cuda_runtime(node)
    simulate_other_ranks(node.gpus)
    skip_triton_launches()
    skip_forward_passes(start_up.captured)
    if not graph_fallback:
        _keep_configured_graph_mode(config)
    simulate_gpu_tensors()
    simulate_device_work(node.gpu)

    def start_without_sockets(engine: Any, *_: Any, vllm_config: Any, **__: Any) -> None:
        core.EngineCore.__init__(engine, vllm_config, _one_rank_executor(node, start_up), False)
        raise _EngineIsUp

    for process in (core.EngineCoreProc, core.DPEngineCoreProc):
        replace(process, "__init__", start_without_sockets)
    replace(signal, "signal", returning())  # vLLM's handlers would hide a kill from outside
    try:
        with _loading_no_weights(config):
            core.EngineCoreProc.run_engine_core(vllm_config=config)
    except _EngineIsUp:
        return
    except Exception as error:
        if start_up.model_loaded and rests_on_other_stages(config, error):
            raise Unsupported(UNLIKE_STAGES) from None
        raise
    raise Unsupported("the engine process ended without building an engine")


@contextlib.contextmanager
def _loading_no_weights(config: Any) -> Iterator[None]:
    """The case's own values are put back, or an oracle would blame vLLM for overriding them."""
    loads = (config.load_config, getattr(config.speculative_config, "draft_load_config", None))
    asked = [(load, load.load_format, load.model_loader_extra_config) for load in loads if load is not None]
    for load, _, _ in asked:
        load.load_format, load.model_loader_extra_config = "dummy", {}
    try:
        yield
    finally:
        for load, load_format, extra in asked:
            load.load_format, load.model_loader_extra_config = load_format, extra


def _keep_configured_graph_mode(config: Any) -> None:
    """Takes the runner's first defence away, so that a golden can test the second one behind it."""
    compilation = config.compilation_config
    replace(type(compilation), "resolve_cudagraph_mode_and_sizes", returning(compilation.cudagraph_mode))


def _one_rank_executor(node: Node, start_up: StartUp) -> type:
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    class OneRankExecutor(UniProcExecutor):  # type: ignore[misc]
        """Runs the first rank of the last pipeline stage, which holds the sampler and the speculator."""

        def _init_executor(self) -> None:
            start_up.executor = self
            super()._init_executor()
            start_up.model_loaded = True

        def _distributed_args(self) -> tuple[str, int, int]:
            parallel = self.parallel_config
            rank = parallel.world_size - parallel.world_size // parallel.pipeline_parallel_size
            return "tcp://127.0.0.1:0", rank, rank % min(parallel.local_world_size or 1, node.gpus)

        def collective_rpc(self, *args: Any, **kwargs: Any) -> Any:
            results = super().collective_rpc(*args, **kwargs)
            return results * self.parallel_config.world_size if isinstance(results, list) else results

        def determine_available_memory(self) -> list[int]:
            available: list[int] = super().determine_available_memory()
            if self.cache_config.kv_cache_memory_bytes:
                return available
            return [min(size, _ample_cache_bytes(self.vllm_config, start_up.runner)) for size in available]

    return OneRankExecutor


def _ample_cache_bytes(config: Any, runner: Any) -> int:
    """A tiny model would fill a GPU with millions of blocks, which take seconds to list. This is plenty."""
    model = config.model_config
    weights = sum(parameter.nbytes for parameter in runner.model.parameters())
    heads, layers = (
        model.get_num_kv_heads(config.parallel_config),
        model.get_num_layers(config.parallel_config),
    )
    longest_sequence = 8 * (layers + 1) * heads * model.get_head_size() * model.max_model_len
    states = (
        (8 << 20) * config.scheduler_config.max_num_seqs if model.is_hybrid or model.is_attention_free else 0
    )
    return int(max(1 << 28, 8 * weights, 2 * longest_sequence, states))
