"""What the engine core takes for its GPUs."""

from __future__ import annotations

from typing import Any

from vllm.v1.executor.abstract import Executor

from vllm_harness.gpu.errors import Unsupported
from vllm_harness.inside.scheduler.layers import layer_specs
from vllm_harness.inside.scheduler.worker import ShadowWorker
from vllm_harness.strategies.scheduler.case import Trace

_ANSWERS: dict[str, object] = {
    "determine_available_memory": 1 << 40,  # the number of blocks is set outright
    "extensible_kv_cache_unsupported_reason": "there is no memory to extend",
    "get_supported_kv_cache_layouts": ["LBNHC", "LBHNC", "BLNHC", "BLHNC"],
    "get_supported_tasks": ("generate",),
    "get_kv_connector_handshake_metadata": None,
}
_NEED_NO_ANSWER = (
    "compile_or_warm_up_model",
    "disable_extensible_kv_cache",
    "notify_kv_cache_ready",
    "set_kv_cache_layout",
    "shutdown",
)


class CacheAccepted(BaseException):
    """Ends a start that only asks whether the pool is large enough."""


class _Result:
    """A future. The step has run, but counts as running until the engine asks for its result."""

    def __init__(self, worker: ShadowWorker, output: Any) -> None:
        self._worker, self._step, self._output = worker, worker.steps, output

    def done(self) -> bool:
        return False

    def result(self) -> Any:
        self._worker.collect(self._step)
        return self._output


class ShadowExecutor(Executor):  # type: ignore[misc]
    def __init__(self, config: Any, trace: Trace, *, only_asks: bool) -> None:
        self._trace, self._only_asks = trace, only_asks
        super().__init__(config)

    def _init_executor(self) -> None:
        self._layers = layer_specs(self._trace, self.vllm_config)

    def check_health(self) -> None:
        """Nothing can fail."""

    def initialize_from_config(self, kv_cache_configs: list[Any]) -> None:
        if self._only_asks:
            raise CacheAccepted
        self.worker = ShadowWorker(self._trace, self.vllm_config, kv_cache_configs[0])

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> _Result:
        self._result = _Result(self.worker, self.worker.execute(scheduler_output))
        return self._result

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> _Result:
        return self._result

    def take_draft_token_ids(self) -> Any:
        return self.worker.take_drafts()

    def reset_encoder_cache(self) -> None:
        self.worker.forget_images()

    def collective_rpc(self, method: str, *_: Any, **__: Any) -> list[Any]:
        ranks = range(self.parallel_config.world_size)
        if method in ("get_kv_cache_layer_configs", "get_kv_cache_spec"):
            return [dict(self._layers) for _ in ranks]
        if method in _ANSWERS:
            return [_ANSWERS[method] for _ in ranks]
        if method in _NEED_NO_ANSWER:
            return []
        raise Unsupported(f"the engine asks its workers to {method}, which the shadow cannot do")
