"""vLLM's executor for the software GPU: each real rank is a process, with one worker."""

from __future__ import annotations

import copy
from concurrent.futures import Future
from typing import Any, ClassVar

import cloudpickle
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from vllm_harness.gpu import installed
from vllm_harness.gpu.cuda.properties import MOST_DEVICES
from vllm_harness.gpu.ranks.world import FORKED
from vllm_harness.inside.engine.ranks import Ranks


class RanksExecutor(UniProcExecutor):  # type: ignore[misc]
    latest: ClassVar[Any] = None  # so that a refused start still says what had been chosen
    ranks: ClassVar[Ranks]
    available_bytes = given_bytes = 0  # what the GPU would really give the cache, and what it gets

    def _init_executor(self) -> None:
        """A rank with no engine core stays here, and does what its core asks."""
        RanksExecutor.latest, core = self, self.ranks.cores[self.ranks.own_replica]
        super()._init_executor()
        # That picks its share of what goes to every rank.
        self.driver_worker.global_rank = FORKED.rank % self.ranks.size
        while FORKED.rank != core:
            method, args, kwargs = cloudpickle.loads(FORKED.receive(core, "call", in_collective=False))
            FORKED.send(core, "result", super().collective_rpc(method, args=args, kwargs=kwargs)[0])

    def _distributed_args(self) -> tuple[str, int, int]:
        if (gpu := installed()) is None:
            return super()._distributed_args()  # type: ignore[no-any-return]
        on_node = min(self.parallel_config.local_world_size or 1, gpu.count, MOST_DEVICES)
        return "tcp://127.0.0.1:0", (rank := FORKED.rank % self.ranks.size), rank % on_node

    def collective_rpc(
        self, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None, **how: Any
    ) -> Any:
        peers = [peer for peer in FORKED.peers if peer in self.ranks.own_workers]
        call = cloudpickle.dumps((method, args, kwargs)) if peers else b""
        for peer in peers:
            FORKED.send(peer, "call", call)
        own = super().collective_rpc(method, timeout, args, kwargs, **how)
        if isinstance(own, Future) and own.done():
            own.result()  # the others may be waiting for this rank
        results = {peer: FORKED.receive(peer, "result", in_collective=False) for peer in peers}
        if method in ("execute_model", "sample_tokens") and self.kv_output_aggregator and self.ranks.size > 1:
            return self._aggregated(own, results)
        if how.get("single_value") or not isinstance(own, list):
            return own
        return [results.get(FORKED.stand_in_for(rank), own[0]) for rank in self.ranks.own_workers]

    def _aggregated(self, own: Any, results: dict[int, Any]) -> Any:
        """A connector's transfer is done only once every rank has said so. vLLM's aggregator counts them."""
        results = results | {FORKED.rank: own.result() if isinstance(own, Future) else own}
        outputs = [
            results[rank] if rank in results else copy.deepcopy(results[FORKED.stand_in_for(rank)])
            for rank in self.ranks.own_workers
        ]
        merged = self.kv_output_aggregator.aggregate(outputs, output_rank=self.ranks.first_core)
        if not isinstance(own, Future):
            return merged
        (done := Future[Any]()).set_result(merged)
        return done

    def shutdown(self) -> None:
        """The process ends with the case."""

    @property
    def runner(self) -> Any:
        wrapper = getattr(self, "driver_worker", None)
        worker = vars(wrapper).get("worker") if wrapper else None  # its `__getattr__` needs the worker
        return getattr(worker, "model_runner", None)

    def determine_available_memory(self) -> list[int]:
        available: list[int] = super().determine_available_memory()
        self.available_bytes = self.given_bytes = min(available)
        if self.cache_config.kv_cache_memory_bytes:
            return available
        self.given_bytes = min(self.available_bytes, self._ample_cache_bytes())
        return [min(size, self.given_bytes) for size in available]

    def initialize_from_config(self, kv_cache_configs: list[Any]) -> None:
        self._planned_blocks = min(config.num_blocks for config in kv_cache_configs)
        super().initialize_from_config(kv_cache_configs)

    def compile_or_warm_up_model(self) -> Any:
        """An extensible KV cache gets its final size from what is free after the warm-up."""
        results = super().compile_or_warm_up_model()
        measured = [getattr(result, "num_kv_blocks", None) for result in results or ()]
        blocks = min((count for count in measured if count is not None), default=self._planned_blocks)
        if blocks < self._planned_blocks:
            self.available_bytes = self.given_bytes = self.given_bytes * blocks // self._planned_blocks
        return results

    def _ample_cache_bytes(self) -> int:
        """A tiny model would fill a GPU with millions of blocks, which take seconds to list."""
        model, parallel = self.model_config, self.parallel_config
        weights = sum(parameter.nbytes for parameter in self.runner.model.parameters())
        heads, layers = model.get_num_kv_heads(parallel), model.get_num_layers(parallel)
        longest_sequence = 8 * (layers + 1) * heads * model.get_head_size() * model.max_model_len
        has_states = model.is_hybrid or model.is_attention_free
        states = (8 << 20) * self.scheduler_config.max_num_seqs if has_states else 0
        return int(max(1 << 28, 8 * weights, 2 * longest_sequence, states))
