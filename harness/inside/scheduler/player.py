"""Takes an engine core through a trace, and then on until it is idle."""

from __future__ import annotations

import math
from typing import Any

from vllm_harness.inside.scheduler.breach import Broken
from vllm_harness.inside.scheduler.client import Client
from vllm_harness.inside.scheduler.worker import ShadowWorker
from vllm_harness.inside.stalls import why_nothing_runs
from vllm_harness.strategies.scheduler.actions import Abort, Add, Reset, Step, Transfer
from vllm_harness.strategies.scheduler.case import Trace

# With no lag left, an answer comes within so many steps for each token of a prompt,
# and a batch within so many for each request that may be waiting for the connector.
_PATIENCE = 8


class Player:
    def __init__(self, trace: Trace, core: Any) -> None:
        self._trace, self._core, self._scheduler = trace, core, core.scheduler
        self.worker: ShadowWorker = core.model_executor.worker
        self._transfers = self.worker.transfers
        self._silent = self._empty = 0  # steps in a row with no answer, and with no batch either
        self._client = Client(core, trace.max_len, self._transfers.failed if self._transfers else set())
        if self._transfers:
            block_size = math.lcm(*(group.block_size for group in self.worker.groups))
            self._scheduler.get_kv_connector().follow(trace, block_size)

    def play(self) -> None:
        for step in self._trace.steps:
            match step:
                case Add():
                    self._add(step)
                case Step():
                    self.worker.drafter = step
                    for _ in range(step.times):
                        if not self._is_busy():
                            break
                        self._step()
                case Abort():
                    self._abort(step)
                case Reset():
                    self._reset(step)
                case Transfer() if self._transfers:
                    self._transfers.end_one(step.skip)
        self._run_until_idle()
        self._check_all_is_free()

    def _add(self, add: Add) -> None:
        most = getattr(self._scheduler, "max_mm_embeds_per_request", None)
        if most and sum(run.length for run in add.prompt if run.image) * (1 + add.turns) > most:
            return  # the front end turns it away
        self.worker.counts["requests"] += 1
        self._client.send(add)

    def _abort(self, abort: Abort) -> None:
        """The front end may not have heard yet that the request has ended."""
        name = str(abort.request)
        self.worker.counts["aborts"] += self._client.waiting.pop(name, None) is not None
        if abort.mid_step and self._scheduler.requests.get(name):
            self._core.aborts_queue.put([name])
        else:
            self._core.abort_requests([name])

    def _reset(self, reset: Reset) -> None:
        try:
            done = self._core.reset_prefix_cache(reset.preempt, reset_connector=True)
        except RuntimeError:
            # This is how vLLM declines while transfers or paused sessions hold blocks.
            if not (self._transfers or any(add.turns for add in self._trace.requests)):
                raise
            done = False
        if done:
            self.worker.counts["resets"] += 1
            self.worker.forget()
            if reset.encoder:
                self._core.reset_encoder_cache()

    def _is_busy(self) -> bool:
        return bool(self._scheduler.has_requests() or self._core.batch_queue)

    def _step(self) -> None:
        outputs, executed = self._core.step_fn()
        self._core.post_step(executed)
        self._silent, self._empty = self._silent + 1, 0 if executed else self._empty + 1
        for batch in (outputs or {}).values():
            for output in batch.outputs:
                self._client.receive(output)
                self._silent = self._empty = 0

    def _run_until_idle(self) -> None:
        if self._transfers:
            self._transfers.lag = False
        self._silent = self._empty = 0
        requests = len(self.worker.requests)
        most_silent, most_empty = _PATIENCE * (self._trace.max_len + requests), _PATIENCE * (2 + requests)
        while self._is_busy() and self._silent < most_silent and self._empty < most_empty:
            self._step()
        if self._client.waiting:
            name = next(iter(self._client.waiting))
            blocks, condition = len(self.worker.pool.pages), why_nothing_runs(self._step)
            detail = f"request {name} waits for ever, with a pool of {blocks} blocks, held by `{condition}`"
            raise Broken("ends", "an admitted request never ends", detail, condition)
        if self._is_busy():
            raise Broken(
                "ends", "the engine never becomes idle", f"{self._silent} steps after the last answer"
            )

    def _check_all_is_free(self) -> None:
        pool, encoder = self._scheduler.kv_cache_manager.block_pool, self._scheduler.encoder_cache_manager
        usable = [block.block_id for block in pool.blocks if block is not pool.null_block]
        free = sorted(block.block_id for block in pool.free_block_queue.get_all_free_blocks())
        if free != usable or pool.get_num_free_blocks() != len(usable):
            detail = (
                f"{len(set(free))} of {len(usable)} are, and the pool counts {pool.get_num_free_blocks()}"
            )
            raise Broken("frees", "blocks are not free when all requests have ended", detail)
        if encoder.num_freeable_slots != encoder.cache_size:
            detail = f"{encoder.num_freeable_slots} of {encoder.cache_size} slots are"
            raise Broken("frees", "the encoder's cache is not free when all requests have ended", detail)
        if kept := {*self._scheduler.requests, *self.worker.live}:
            raise Broken("frees", "a request is kept after its end", f"request {min(kept)}")
