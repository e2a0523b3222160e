"""Makes the expert-parallel load balancer (EPLB) move experts now, and not after thousands of steps."""

from __future__ import annotations

from typing import Any

from vllm_harness.inside.engine.front_end import FrontEnd

_STEPS_AHEAD = 3  # in which it records the load
_REQUESTS = 8  # an asynchronous balancer moves one layer at a time, while requests are served


def move_experts(front: FrontEnd) -> bool:
    """Serve a lopsided load across a rearrangement. Return whether any expert changed its place."""
    from vllm import SamplingParams

    before = front.llm.collective_rpc(_placement)
    front.llm.collective_rpc(_bring_forward)
    params = SamplingParams(temperature=0, max_tokens=2 * _STEPS_AHEAD, ignore_eos=True, detokenize=False)
    for _ in range(_REQUESTS):
        front.add("plain", {"prompt_token_ids": [10] * 8}, params)
        list(front.finish())
        if front.llm.collective_rpc(_placement) != before:
            return True
    return False


def _placement(worker: Any) -> list[Any]:
    states = worker.model_runner.eplb_state.model_states.values()
    return [state.physical_to_logical_map.tolist() for state in states]


def _bring_forward(worker: Any) -> None:
    state = worker.model_runner.eplb_state
    state.expert_rearrangement_step = max(0, state.expert_rearrangement_step_interval - _STEPS_AHEAD)
