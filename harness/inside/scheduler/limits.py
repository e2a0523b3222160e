"""The budgets for which a worker sizes its buffers, and the encoder's cache."""

from __future__ import annotations

from typing import Any

from vllm_harness.inside.scheduler.breach import Broken
from vllm_harness.inside.scheduler.sequence import Sequence
from vllm_harness.strategies.scheduler.actions import LARGEST_IMAGE


def _hold(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise Broken("limits", f"a step has too many {what}", f"{amount}, where {limit} are allowed")


class Limits:
    def __init__(self, config: Any) -> None:
        scheduling, speculation = config.scheduler_config, config.speculative_config
        self._inputs = scheduling.max_num_batched_tokens
        self._tokens = getattr(scheduling, "max_num_scheduled_tokens", None) or self._inputs
        self._requests = getattr(scheduling, "max_num_active_seqs", None) or scheduling.max_num_seqs
        self._chunks = scheduling.enable_chunked_prefill
        adapts = getattr(scheduling, "long_prefill_token_threshold_adaptive", False)
        self._chunk = (
            self._chunks and not adapts and scheduling.long_prefill_token_threshold
        ) or self._tokens
        self._adapters = config.lora_config.max_loras if config.lora_config else 0
        self._positions = config.model_config.max_model_len
        self._drafts = speculation.num_speculative_tokens if speculation else 0
        self._drafters_inputs = getattr(speculation, "max_num_new_slots_for_drafting", 0)

    def check_batch(self, output: Any, live: dict[str, Sequence]) -> None:
        sizes = output.num_scheduled_tokens
        if (total := sum(sizes.values())) != output.total_num_scheduled_tokens:
            detail = f"{output.total_num_scheduled_tokens} is not the sum of {sizes}"
            raise Broken("protocol", "a step's total is wrong", detail)
        _hold("tokens", total, self._tokens)
        _hold("tokens for its drafter", total + len(sizes) * self._drafters_inputs, self._inputs)
        _hold("requests", len(live), self._requests)
        if len(sizes) > 1:
            _hold("tokens of one request", max(sizes.values()), self._chunk)
        if self._adapters:
            _hold("adapters", len({live[name].adapter for name in sizes} - {0}), self._adapters)

    def check_row(self, sequence: Sequence, end: int, drafts: int) -> None:
        _hold("positions", end, self._positions)
        _hold("drafts", drafts, self._drafts)
        if not self._chunks and end < sequence.prompt_length:
            detail = f"request {sequence.name} stops at {end} of {sequence.prompt_length} tokens"
            raise Broken("limits", "a prompt is split, though chunked prefill is off", detail)


class EncoderCache:
    def __init__(self, config: Any) -> None:
        scheduling = config.scheduler_config
        self._budget = max(scheduling.max_num_encoder_input_tokens, LARGEST_IMAGE)
        self._room = max(scheduling.encoder_cache_size or self._budget, LARGEST_IMAGE)
        self._splits = not scheduling.disable_chunked_mm_input
        self.held: dict[str, int] = {}

    def encode(self, output: Any, live: dict[str, Sequence]) -> int:
        """Returns how many images that was."""
        for picture in output.free_encoder_mm_hashes:
            self.held.pop(picture, None)
        for name, updates in getattr(output, "encoder_input_updates", {}).items():
            for index, pixels in updates.items():
                live[name].has_pixels[index] = pixels is not None
        sizes = []
        for name, indices in output.scheduled_encoder_inputs.items():
            for index in indices:
                if name not in output.num_scheduled_tokens or not live[name].has_pixels[index]:
                    detail = f"image {index} of request {name}"
                    raise Broken("protocol", "a step encodes an image that the worker does not have", detail)
                _, size, picture = live[name].images[index]
                self.held[picture] = size
                sizes.append(size)
        _hold("image tokens to encode", sum(sizes), self._budget)
        _hold("image tokens in the encoder's cache", sum(self.held.values()), self._room)
        return len(sizes)

    def read(self, sequence: Sequence, end: int) -> None:
        for first, size, picture in sequence.images:
            if first < end and sequence.computed < first + size:
                detail = f"request {sequence.name} runs to token {end}, with an image at {first}"
                if picture not in self.held:
                    raise Broken("reads", "a step reads an image that is not in the encoder's cache", detail)
                if not self._splits and end < first + size:
                    raise Broken("limits", "an image is split, though that is turned off", detail)
