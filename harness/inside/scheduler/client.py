"""Sends a trace's requests, and holds the answers to what each should get."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest

from vllm_harness.inside.scheduler.breach import Broken
from vllm_harness.strategies.scheduler.actions import Add


@dataclass
class Answer:
    """What is still to come."""

    tokens: list[int]
    reason: str


def core_request(add: Add, arrival: int) -> Any:
    tokens: list[int] = []
    images = []
    for run in add.prompt:
        if run.image:
            place, picture = PlaceholderRange(len(tokens), run.length), f"image {run.image} of {run.length}"
            images.append(MultiModalFeatureSpec(MultiModalKwargsItem({}), "image", picture, place))
        tokens += run.tokens()
    stops = [tokens[-1] + add.stop_after] if add.stop_after else None
    params = SamplingParams(
        max_tokens=add.max_tokens, stop_token_ids=stops, skip_reading_prefix_cache=add.uncached
    )
    params.update_from_generation_config({}, tokens[-1] + add.eos_after if add.eos_after else None)
    return EngineCoreRequest(
        request_id=str(add.request),
        prompt_token_ids=tokens,
        mm_features=images or None,
        sampling_params=params,
        pooling_params=None,
        arrival_time=float(arrival),
        lora_request=LoRARequest(f"adapter {add.adapter}", add.adapter, "adapter") if add.adapter else None,
        cache_salt=f"salt {add.salt}" if add.salt else None,
        data_parallel_rank=None,
        priority=add.priority,
    )


class Client:
    def __init__(self, max_len: int, may_fail: set[str]) -> None:
        self._max_len, self._may_fail = max_len, may_fail
        self.waiting: dict[str, Answer] = {}

    def expect(self, add: Add) -> None:
        room, first = min(add.max_tokens, self._max_len - add.length), add.prompt[-1].tokens()[-1] + 1
        stops = [count for count in (add.stop_after, add.eos_after) if 0 < count <= room]
        tokens = list(range(first, first + min(stops, default=room)))
        self.waiting[str(add.request)] = Answer(tokens, "stop" if stops else "length")

    def receive(self, output: Any) -> None:
        name, tokens = output.request_id, output.new_token_ids
        reason = "" if output.finish_reason is None else str(output.finish_reason)
        if (answer := self.waiting.get(name)) is None:
            raise Broken("answers", "a request is answered after its end", f"request {name} gets {tokens}")
        if tokens != answer.tokens[: len(tokens)]:
            detail = f"request {name} gets {tokens}, where {answer.tokens[: len(tokens)]} are next"
            raise Broken("answers", "a request gets the wrong tokens", detail)
        del answer.tokens[: len(tokens)]
        due = "" if answer.tokens else answer.reason
        if reason != due and not (reason == "error" and name in self._may_fail):
            detail = (
                f"request {name} ends with {reason or 'nothing'}, with {len(answer.tokens)} tokens to come"
            )
            raise Broken("answers", "a request ends in the wrong way", detail)
        if reason:
            del self.waiting[name]
