"""What an operator does to a running engine. None of it may change an answer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from vllm_harness.inside.engine.front_end import FrontEnd
from vllm_harness.inside.engine.moving_experts import move_experts
from vllm_harness.strategies.engine.case import Exercise

# Where a prefix can still come from after each reset.
_LOADS = {
    "reset-prefix-cache": "loads from the KV connector",
    "reset-connector": "loads from the KV connector's files",
}


@contextlib.contextmanager
def exercised(front: FrontEnd, name: Exercise, checkpoint: Path | None = None) -> Iterator[bool]:
    """Do it if the engine's options allow, and yield whether they do. The block then repeats a request."""
    llm, hits = front.llm, front.seen["prefix-cache hits"]
    if name == "reset-prefix-cache":
        front.settle()
        llm.reset_prefix_cache()
    elif name == "reset-connector" and front.config.kv_transfer_config:
        front.settle()
        llm.reset_prefix_cache(reset_connector=True)
        front.settle()
    elif name == "sleep" and front.config.model_config.enable_sleep_mode:
        llm.sleep(1)
        llm.wake_up()
    elif name == "reload-weights" and checkpoint:
        with _without_weights(front):
            llm.collective_rpc("reload_weights", kwargs={"weights_path": str(checkpoint)})
        llm.reset_prefix_cache()
    elif name == "reload-adapters" and front.config.lora_config:
        for number in llm.list_loras():
            llm.remove_lora(number)
        llm.reset_prefix_cache()
    elif name == "move-experts" and checkpoint and _balances(front) and move_experts(front):
        llm.reset_prefix_cache()
    else:
        yield False
        return
    yield True
    front.seen[name] += 1
    if name in _LOADS:
        front.seen[_LOADS[name]] += front.seen["prefix-cache hits"] - hits


@contextlib.contextmanager
def _without_weights(front: FrontEnd) -> Iterator[None]:
    """Discard the weights, so that one that is not reloaded shows. Not with a draft, which stays lost."""
    if not front.config.model_config.enable_sleep_mode or front.config.speculative_config:
        yield
        return
    front.llm.sleep(2)
    front.llm.wake_up(["weights"])
    yield
    front.llm.wake_up()


def _balances(front: FrontEnd) -> bool:
    return bool(front.config.parallel_config.enable_eplb) and "generate" in front.llm.get_supported_tasks()
