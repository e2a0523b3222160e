"""Sends a trace's requests, and holds the answers to what each should get."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest

from vllm_harness.inside.scheduler.breach import Broken
from vllm_harness.strategies.scheduler.actions import Add


@dataclass
class Turn:
    """What is still to come of one answer."""

    tokens: list[int]
    reason: str


@dataclass
class Conversation:
    add: Add
    turns: list[Turn]
    unsent: int  # inputs, of which a session's last only closes it


def core_request(add: Add, arrival: int, *, resumable: bool = False) -> Any:
    tokens: list[int] = []
    images = []
    for run in add.prompt:
        if run.image:
            place, picture = PlaceholderRange(len(tokens), run.length), f"image {run.image} of {run.length}"
            images.append(MultiModalFeatureSpec(MultiModalKwargsItem.dummy(), "image", picture, place))
        tokens += run.tokens()
    params = SamplingParams(
        max_tokens=add.max_tokens,
        stop_token_ids=[tokens[-1] + add.stop_after] if add.stop_after else None,
        skip_reading_prefix_cache=add.uncached,
        extra_args={"kv_cache_report_mode": "full"},  # cache events, where they are on, also tell of hits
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
        resumable=resumable,
    )


def _turns(add: Add, max_len: int) -> list[Turn]:
    """Those whose input fits. An input takes the place of the last token of the answer before it."""
    turns: list[Turn] = []
    length, first = add.length, add.prompt[-1].tokens()[-1] + 1
    while len(turns) <= add.turns and length < max_len:
        room = min(add.max_tokens, max_len - length)
        stops = [count for count in (add.stop_after, add.eos_after) if 0 < count <= room]
        count = min(stops, default=room)
        turns.append(Turn(list(range(first, first + count)), "stop" if stops else "length"))
        length += count - 1 + add.length
    return turns


class Client:
    def __init__(self, core: Any, max_len: int, may_fail: set[str]) -> None:
        self._core, self._max_len, self._may_fail = core, max_len, may_fail
        self._arrivals = itertools.count()
        self.waiting: dict[str, Conversation] = {}

    def send(self, add: Add) -> None:
        turns = _turns(add, self._max_len)
        self.waiting[str(add.request)] = talk = Conversation(add, turns, len(turns) + bool(add.turns))
        for _ in range(1 if add.waits else talk.unsent):
            self._send_next(talk)

    def _send_next(self, talk: Conversation) -> None:
        talk.unsent -= 1
        request = core_request(talk.add, next(self._arrivals), resumable=talk.unsent > 0)
        self._core.add_request(*self._core.preprocess_add_request(request))

    def receive(self, output: Any) -> None:
        name, tokens = output.request_id, output.new_token_ids
        reason = "" if output.finish_reason is None else str(output.finish_reason)
        if (talk := self.waiting.get(name)) is None:
            raise Broken("answers", "a request is answered after its end", f"request {name} gets {tokens}")
        turn = talk.turns[0]
        if tokens != turn.tokens[: len(tokens)]:
            detail = f"request {name} gets {tokens}, where {turn.tokens[: len(tokens)]} are next"
            raise Broken("answers", "a request gets the wrong tokens", detail)
        del turn.tokens[: len(tokens)]
        if reason == "error" and name in self._may_fail:
            del self.waiting[name]
        elif reason != ("" if turn.tokens else turn.reason):
            detail = f"request {name} ends with {reason or 'nothing'}, and {len(turn.tokens)} tokens to come"
            raise Broken("answers", "a request ends in the wrong way", detail)
        elif reason:
            del talk.turns[0]
            if talk.unsent:
                self._send_next(talk)
            if not talk.turns:
                del self.waiting[name]
