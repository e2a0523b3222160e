"""A worker with no model. It does to the shadow what the scheduler's output tells a real one to do."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, NamedTuple

from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from vllm_harness.inside.scheduler.breach import Broken
from vllm_harness.inside.scheduler.layers import STEP_NAMES_CHECKPOINTS, shadow_groups
from vllm_harness.inside.scheduler.limits import EncoderCache, Limits
from vllm_harness.inside.scheduler.sequence import Sequence
from vllm_harness.inside.scheduler.shadow import JUNK, AttentionGroup, MambaGroup, Pool
from vllm_harness.inside.scheduler.transfers import Transfers
from vllm_harness.strategies.scheduler.actions import Step
from vllm_harness.strategies.scheduler.case import Trace

_WRONG_DRAFT = 1  # the model never counts to it
_WANTS_INDEX = "req_id_to_index" in {field.name for field in dataclasses.fields(ModelRunnerOutput)}


class Row(NamedTuple):
    """A request's part in a step. Its drafts are the last of its tokens."""

    sequence: Sequence
    end: int
    drafts: int
    accepted: int


class ShadowWorker:
    """Its model answers each token with the next number."""

    def __init__(self, trace: Trace, config: Any, cache: Any) -> None:
        self.pool = Pool(cache.num_blocks)
        self.groups = shadow_groups(trace, config, cache, self.pool)
        self.requests = {str(add.request): add for add in trace.requests}
        self.counts: collections.Counter[str] = collections.Counter()
        self.transfers = Transfers(self.groups, self.counts) if trace.connector else None
        self.live: dict[str, Sequence] = {}
        self.drafter = Step()
        self._preempted: dict[str, Sequence] = {}
        self._attention = [group for group in self.groups if isinstance(group, AttentionGroup)]
        self._mamba = [group for group in self.groups if isinstance(group, MambaGroup)]
        self._limits = Limits(config)
        self._encoder = EncoderCache(config) if trace.images else None
        self._drafts, self._max_len = trace.drafts if trace.drafter else 0, trace.max_len
        # The slots past a step's last token that the drafter fills. A block drafter also feeds its anchor.
        self._lookahead = {"": 0, "ngram": 0, "dflash": trace.drafts + 1}.get(trace.drafter, trace.drafts - 1)
        self._batch: list[Sequence] = []
        self._running: dict[int, set[int]] = {}  # the blocks written by each step that is not yet collected
        self.steps = 0

    def collect(self, step: int) -> None:
        self._running.pop(step, None)

    def forget(self) -> None:
        for block in range(len(self.pool.pages)):
            self.pool.wipe(block)

    def forget_images(self) -> None:
        if self._encoder:
            self._encoder.held.clear()

    def take_drafts(self) -> Any:
        return DraftTokenIds([item.name for item in self._batch], [list(item.drafts) for item in self._batch])

    def execute(self, output: Any) -> Any:
        self.steps += 1
        self.pool.written = set()
        self._update_requests(output)
        self._limits.check_batch(output, self.live)
        if self._encoder:
            self.counts["images"] += self._encoder.encode(output, self.live)
        self._prepare_blocks(output)
        transferred = self.transfers.finish() if self.transfers else None
        sizes, drafts = output.num_scheduled_tokens, output.scheduled_spec_decode_tokens
        rows = [self._row(self.live[name], size, drafts.get(name, ())) for name, size in sizes.items()]
        self._forward(rows, (STEP_NAMES_CHECKPOINTS and output.mamba_prefill_checkpoints) or {})
        for name in self.live.keys() - sizes.keys():
            if not self.pool.written.isdisjoint((idle := self.live[name]).blocks):
                for group in self.groups:
                    group.verify(idle, idle.computed, "writes")
        self._batch = [row.sequence for row in rows]
        index = {"req_id_to_index": {name: at for at, name in enumerate(sizes)}} if _WANTS_INDEX else {}
        sampled = [self._sample(row) for row in rows]
        return ModelRunnerOutput(
            list(sizes), sampled_token_ids=sampled, kv_connector_output=transferred, **index
        )

    def _update_requests(self, output: Any) -> None:
        live, cached = self.live, output.scheduled_cached_reqs
        for name in output.preempted_req_ids or ():
            self.counts["preemptions"] += 1
            if name in live:
                self._preempted[name] = live.pop(name)
        for name in output.finished_req_ids:
            live.pop(name, None)
        for new in output.scheduled_new_reqs:
            tokens, salt = new.prefill_token_ids or new.prompt_token_ids, self.requests[new.req_id].salt
            sequence = Sequence(new.req_id, tokens, new.mm_features, new.lora_request, salt)
            sequence.prompt_length = len(new.prompt_token_ids)
            self._admit(sequence, new.block_ids, new.num_computed_tokens)
        resumed = getattr(cached, "resumed_req_ids", ())  # for the older of vLLM's two runners
        for at, name in enumerate(cached.req_ids):
            blocks, told = cached.new_block_ids[at], cached.num_computed_tokens[at]
            if name in resumed:
                sequence = self._preempted.pop(name)
                sequence.cut(sequence.prompt_length + cached.num_output_tokens[at])
                self._admit(sequence, blocks, told)
            elif name in live:
                self._carry_on(live[name], blocks, told)
        named = {*cached.req_ids, *(new.req_id for new in output.scheduled_new_reqs)}
        if odd := (named ^ output.num_scheduled_tokens.keys()) | (named - live.keys()):
            raise Broken(
                "protocol", "a step has a request that the worker was not given", f"request {min(odd)}"
            )

    def _admit(self, sequence: Sequence, block_ids: Any, computed: int) -> None:
        name = sequence.name
        if name in self.live and not self.requests[name].turns:
            raise Broken("protocol", "a running request is sent as a new one", f"request {name}")
        if computed and self.requests[name].uncached and not self.requests[name].turns:
            raise Broken("limits", "a request that may not use the prefix cache does", f"request {name}")
        self.counts["prefix hits"] += computed > 0
        sequence.install(block_ids, computed)
        self.live[name] = sequence

    def _carry_on(self, sequence: Sequence, block_ids: Any, told: int) -> None:
        """The scheduler takes the drafts of steps that it has not collected for accepted."""
        if block_ids:
            sequence.append(block_ids)
        expected = sequence.computed
        if sequence.rejections:
            sequence.rejections = [item for item in sequence.rejections if item[0] in self._running]
            expected += sum(count for _, count in sequence.rejections)
        if told != expected:
            detail = f"it puts request {sequence.name} at token {told}, not {expected}"
            raise Broken("protocol", "the scheduler loses count of a request's tokens", detail)

    def _prepare_blocks(self, output: Any) -> None:
        pool = self.pool
        for block in output.new_block_ids_to_zero or ():
            pool.wipe(block)
        if copies := output.kv_cache_block_copies:
            self.counts["block copies"] += len(copies)
            # The runner copies all at once, so the second of a chain would get what was there before.
            if chained := {copy.src_block_id for copy in copies} & {copy.dst_block_id for copy in copies}:
                raise Broken(
                    "limits", "a step copies from a block that it also copies to", f"block {min(chained)}"
                )
            pool.copy([(copy.src_block_id, copy.dst_block_id) for copy in copies])
        self._running[self.steps] = set(pool.written)
        if self.transfers:
            self.transfers.start(output.kv_connector_metadata, set().union(*self._running.values()))

    def _row(self, sequence: Sequence, size: int, given: list[int]) -> Row:
        end, known = sequence.computed + size, len(sequence.tokens)
        self._limits.check_row(sequence, end, len(given))
        if size <= len(given) or end - len(given) > known or (given and end - len(given) < known):
            detail = f"request {sequence.name} has {known}, and runs to {end} with {len(given)} drafts"
            raise Broken("protocol", "a step has other tokens than the request", detail)
        if self._encoder:
            self._encoder.read(sequence, end)
        accepted = 0
        if given:  # -1 stands for what the worker itself proposed
            own = sequence.drafts + [_WRONG_DRAFT] * len(given)
            sequence.extend(own[at] if token < 0 else token for at, token in enumerate(given))
            tokens = sequence.tokens
            while accepted < len(given) and tokens[known + accepted] == tokens[known + accepted - 1] + 1:
                accepted += 1
        return Row(sequence, end, len(given), accepted)

    def _forward(self, rows: list[Row], checkpoints: dict[int, dict[str, tuple[int, int]]]) -> None:
        """Attention writes a whole batch before it reads. A Mamba layer reads first."""
        pool, earlier = self.pool, self.pool.written
        pool.written = self._running[self.steps]
        for states in self._mamba:
            for row in rows:
                states.verify(row.sequence, row.end, "reads")
        for sequence, end, drafts, accepted in rows:
            for states in self._mamba:
                if checkpoint := checkpoints.get(states.index, {}).get(sequence.name):
                    states.export(sequence, end, *checkpoint)
                sequence.state_column = states.advance(sequence, end, drafts, accepted)
            values = sequence.prints[sequence.computed : end]
            if self._lookahead and end >= len(sequence.tokens):
                values += [JUNK] * min(self._lookahead, self._max_len - end)
            for group in self._attention:
                group.write(sequence, sequence.computed, values)
        for group in self._attention:
            for row in rows:
                group.verify(row.sequence, row.end, "reads")
        pool.written = pool.written | earlier

    def _sample(self, row: Row) -> list[int]:
        sequence, end, drafts, accepted = row
        if end < len(sequence.tokens):
            sequence.computed = end
            return []
        sequence.computed = end - drafts + accepted
        if drafts:
            self.counts["accepted drafts"] += accepted
            sequence.rejections.append((self.steps, drafts - accepted))
            sequence.cut(sequence.computed)
        sequence.extend([token := sequence.tokens[-1] + 1])
        if self._drafts:
            right, count = self.drafter.right, self._drafts - self.drafter.withheld
            sequence.drafts = [token + 1 + at if at < right else _WRONG_DRAFT for at in range(count)]
        return sequence.tokens[-1 - accepted :]
