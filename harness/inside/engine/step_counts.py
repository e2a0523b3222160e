"""Counts what requests really met in the scheduler's steps, as against what they hoped to."""

from __future__ import annotations

import concurrent.futures
from collections import Counter
from typing import Any

from vllm_harness.gpu.errors import passes_on


def count_steps(scheduler: Any, seen: Counter[str]) -> None:
    """From now on, add each step to `seen`."""
    schedule, update = scheduler.schedule, scheduler.update_from_output

    @passes_on
    def schedule_and_watch(*args: Any, **kwargs: Any) -> Any:
        seen.update(_of_step(scheduler, step := schedule(*args, **kwargs)))
        return step

    @passes_on
    def update_and_watch(step: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        sampled = dict(zip(output.req_ids, output.sampled_token_ids or (), strict=False))
        for name, drafts in step.scheduled_spec_decode_tokens.items():
            if tokens := len(sampled.get(name, ())):
                seen.update({"drafts accepted": tokens - 1, "drafts rejected": len(drafts) + 1 - tokens})
        return update(step, output, *args, **kwargs)

    scheduler.schedule, scheduler.update_from_output = schedule_and_watch, update_and_watch


def scheduled(seen: Counter[str]) -> int:
    """Return how many times a request has been in a batch."""
    return seen["prefills"] + seen["decodes"]


def wait_for_grammars(scheduler: Any) -> None:
    """They are compiled in threads. Otherwise a step's batch would depend on the machine's load."""
    for request in scheduler.requests.values():
        pending = (
            vars(request.structured_output_request).values() if request.structured_output_request else ()
        )
        concurrent.futures.wait([item for item in pending if isinstance(item, concurrent.futures.Future)])


def _of_step(scheduler: Any, step: Any) -> dict[str, int]:
    counts = [(scheduler.requests[name], count) for name, count in step.num_scheduled_tokens.items()]
    prefills = [item for item, count in counts if item.num_computed_tokens - count < item.num_prompt_tokens]
    return {
        "prefills": len(prefills),
        "prefill chunks": sum(item.num_computed_tokens < item.num_prompt_tokens for item in prefills),
        "decodes": len(counts) - len(prefills),
        "mixed batches": int(0 < len(prefills) < len(counts)),
        "prefix-cache hits": sum(new.num_computed_tokens > 0 for new in step.scheduled_new_reqs),
        "preemptions": len(step.preempted_req_ids or ()),
        "images": len(step.scheduled_encoder_inputs),
        "requests with an adapter": sum(bool(new.lora_request) for new in step.scheduled_new_reqs),
    }
