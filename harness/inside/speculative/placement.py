"""Where a drafter puts its tokens: which KV blocks it changes, and at which positions."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from vllm_harness.gpu.errors import passes_on
from vllm_harness.inside.speculative.engine import Engine


class PlacementWatch:
    def __init__(self, engine: Engine) -> None:
        self.foreign_blocks: set[int] = set()  # changed, though no request of the batch owns them
        # A token's position less its index in the sequence that attention sees. Any one value is sound.
        self.position_offsets: set[int] = set()
        # For an autoregressive drafter: how far a step's token is from the index after the last one.
        self.step_offsets: set[int] = set()
        self._engine, self._speculator = engine, engine.speculator
        self._rejected: Sequence[int] = ()
        self._first_indices: list[int | None] = []
        self._blocks: dict[str, list[int]] = {}  # of each request in the latest step
        self._watch_scheduling(engine.scheduler)
        if getattr(self._speculator, "draft_attn_layer_names", None):
            self._watch_forward(self._speculator.model)

    @contextlib.contextmanager
    def watching(self, requests: Sequence[str], rejected: Sequence[int]) -> Iterator[None]:
        """Around one proposal."""
        self._rejected, self._first_indices = rejected, []
        caches = self._engine.kv_caches()
        before = [cache.clone() for cache in caches]
        yield
        manager = self._engine.scheduler.kv_cache_manager
        owned = {block for request in requests for block in self._blocks[request]}
        if self._engine.config.compilation_config.cudagraph_mode.name != "NONE":
            owned.add(manager.block_pool.null_block.block_id)  # where the rows that pad a graph may go
        blocks = manager.block_pool.num_gpu_blocks
        for old, new in zip(before, caches, strict=True):
            if len(new) % blocks == 0:
                same = torch.isclose(old, new, rtol=0, atol=0, equal_nan=True).reshape(blocks, -1).all(1)
                self.foreign_blocks |= set((~same).nonzero().flatten().tolist()) - owned

    def _watch_scheduling(self, scheduler: Any) -> None:
        """A step that waits for a grammar drafts late, when a request may have given its blocks back."""
        schedule, blocks_of = scheduler.schedule, scheduler.kv_cache_manager.get_block_ids

        @passes_on
        def schedule_and_watch(*args: Any, **kwargs: Any) -> Any:
            step = schedule(*args, **kwargs)
            self._blocks = {
                name: list(itertools.chain(*blocks_of(name))) for name in step.num_scheduled_tokens
            }
            return step

        scheduler.schedule = schedule_and_watch

    def _watch_forward(self, model: Any) -> None:
        forward = model.forward
        signature = inspect.signature(forward)

        def watched_forward(*args: Any, **kwargs: Any) -> Any:
            positions = (signature.bind(*args, **kwargs).arguments | kwargs).get("positions")
            if positions is not None and positions.dim() == 1:
                self._note_pass(positions.tolist())
            return forward(*args, **kwargs)

        model.forward = watched_forward

    def _note_pass(self, positions: list[int]) -> None:
        from vllm.forward_context import get_forward_context

        by_layer = get_forward_context().attn_metadata or {}
        attention: Any = by_layer.get(min(self._speculator.draft_attn_layer_names))
        if not hasattr(attention, "seq_lens") or len(attention.seq_lens) != len(self._rejected):
            return
        starts = attention.query_start_loc.tolist()
        # At the model's limit vLLM clamps lengths and positions, and they rightly part ways.
        lengths = [
            length if length < self._engine.max_length else None for length in attention.seq_lens.tolist()
        ]
        for length, start, end, rejected in zip(lengths, starts, starts[1:], self._rejected, strict=False):
            # A pass may carry the rejected drafts along as padding, at any position.
            real = range(start, end - rejected if end - start > rejected else end)
            if length is not None:
                self.position_offsets |= {positions[at] - (length - end + at) for at in real}
        if getattr(self._speculator, "advance_draft_positions", False):
            self._note_step(int(self._speculator.current_draft_step), lengths)

    def _note_step(self, step: int, lengths: list[int | None]) -> None:
        if step == 0:  # the first pass covers the rejected drafts too
            pairs = zip(lengths, self._rejected, strict=True)
            self._first_indices = [length and length - rejected for length, rejected in pairs]
        for first, length in zip(self._first_indices, lengths if step else (), strict=False):
            if first is not None and length is not None:
                self.step_offsets.add(length - step - first)
