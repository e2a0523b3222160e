"""The scheduler's half of a KV connector that does with each request what its `Add` says."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

from vllm_harness.gpu.patching import returning
from vllm_harness.inside.scheduler.sequence import Sequence
from vllm_harness.strategies.scheduler.actions import Add
from vllm_harness.strategies.scheduler.case import Trace

_SLOW_LOOKUPS = 2


@dataclass
class Job:
    """A load of the tokens from `start` to `end`, or a send of those up to `end`."""

    sequence: Sequence
    add: Add
    start: int
    end: int


@dataclass
class Jobs:
    loads: list[Job] = field(default_factory=list)
    sends: list[Job] = field(default_factory=list)


class ScriptedConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """It offers what real ones do: a prefill instance's whole prompt, or a store's whole blocks."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = returning()

    supports_divergent_local_hybrid_hits = False

    def follow(self, trace: Trace, block_size: int) -> None:
        self._requests = {str(add.request): add for add in trace.requests}
        self._block_size, self._has_states = block_size, trace.has("mamba")
        # It may be asked to bring the states up to a longer hit of the full layers. It cannot mend a window.
        self.supports_divergent_local_hybrid_hits = trace.connector == "both" and not trace.has("sliding")
        self._jobs = Jobs()
        self._lookups: dict[str, int] = {}
        self._local: dict[str, int] = {}
        self._admitted: set[str] = set()

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        name, length = request.request_id, request.num_prompt_tokens
        add = self._requests[name]
        if not add.remote or add.uncached or name in self._admitted:
            return 0, False
        self._lookups[name] = self._lookups.get(name, 0) + 1
        if add.load == "slow-lookup" and self._lookups[name] <= _SLOW_LOOKUPS:
            return None, False
        if add.remote >= length and add.load != "sync":
            held = length - self._has_states  # a state cannot be wound back to redo the last token
        else:
            held = min(add.remote, length - 1) // self._block_size * self._block_size
        self._local[name] = num_computed_tokens
        more = max(0, held - num_computed_tokens)
        return more, more > 0 and add.load != "sync"

    def may_load_async(self, request: Any) -> bool:
        add = self._requests[request.request_id]
        return bool(add.remote) and add.load != "sync"

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._admitted.add(request.request_id)
        if num_external_tokens:
            start = self._local[request.request_id]
            self._jobs.loads.append(
                self._job(request, blocks.get_block_ids(), start, start + num_external_tokens)
            )

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        is_whole = request.num_output_tokens and str(request.get_finished_reason()) in ("stop", "length")
        sends = bool(self._requests[request.request_id].sends and is_whole and any(block_ids))
        if sends:
            self._jobs.sends.append(self._job(request, block_ids, 0, request.num_prompt_tokens))
        return sends, None

    def build_connector_meta(self, scheduler_output: Any) -> Jobs:
        jobs, self._jobs = self._jobs, Jobs()
        return jobs

    def _job(self, request: Any, block_ids: Any, start: int, end: int) -> Job:
        add = self._requests[name := request.request_id]
        sequence = Sequence(
            name, request.prompt_token_ids, request.mm_features, request.lora_request, add.salt
        )
        sequence.install(block_ids, end)
        return Job(sequence, add, start, end)
