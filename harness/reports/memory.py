"""Does it fit? vLLM's own check has decided by now. This tells by how much."""

from __future__ import annotations

import re
from collections.abc import Iterator

from vllm_harness.records.facts.engine import Memory
from vllm_harness.records.outcome import Outcome
from vllm_harness.strategies.engine.case import EngineCase

_GIB = 1 << 30
# Of a GPU's memory. NCCL's buffers, libraries' workspaces and the graphs themselves are not counted.
_DOUBT = 0.04


def memory_notes(case: EngineCase, outcome: Outcome) -> Iterator[str]:
    memory: Memory | None = outcome.facts.get("memory")
    if not memory:
        return
    tokens = outcome.facts.get("kv_cache_tokens")
    cache = f"{max(0, memory['kv_cache']) / _GIB:.1f} GiB" + (f" ({tokens:,} tokens)" if tokens else "")
    yield (
        f"memory on each GPU, as an estimate: weights {memory['weights'] / _GIB:.1f} GiB, "
        f"KV cache {cache}, of {memory['available'] / _GIB:.1f} GiB that vLLM may use"
    )
    spare = _spare_bytes(memory, outcome)
    if spare is not None and abs(spare) < _DOUBT * (case.simulated_gpu.cuda_memory_mib << 20):
        side = "to spare" if spare >= 0 else "short"
        yield f"the margin is too thin to call: {abs(spare) / _GIB:.1f} GiB {side}, and a real GPU may differ"


def _spare_bytes(memory: Memory, outcome: Outcome) -> float | None:
    """Beyond the cache of one request of the greatest length."""
    if outcome.verdict == "accepted":
        tokens = outcome.facts.get("kv_cache_tokens")
        longest = outcome.facts.get("settings", {}).get("model_config.max_model_len")
        return memory["kv_cache"] * (1 - longest / tokens) if tokens and longest else None
    if needed := re.search(r"([\d.]+) GiB KV cache is needed", outcome.message):
        return min(memory["kv_cache"] - float(needed[1]) * _GIB, -1)  # its message rounds the figure
    return memory["kv_cache"] if memory["kv_cache"] < 0 else None
