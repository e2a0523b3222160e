"""After a connector has loaded a whole prompt, its last token attends to the null block."""

import torch
from vllm import SamplingParams
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.request import Request

BLOCK, WINDOW, PROMPT = 16, 128, 143

spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=64, dtype=torch.bfloat16)
layer = SlidingWindowManager.layer_config(spec, sliding_window=WINDOW)
group = KVCacheGroup({"layer": layer.spec}, layer.manager_config, BLOCK)
config = KVCacheConfig(num_blocks=64, kv_cache_tensors=[], kv_cache_groups=[group])
manager = KVCacheManager(config, 1024, BLOCK, BLOCK, enable_caching=False)
request = Request("0", [5] * PROMPT, SamplingParams(), None)

# The scheduler allocates like this for an asynchronous load, and later computes the last token again.
manager.allocate_slots(request, 0, num_external_computed_tokens=PROMPT, delay_cache_blocks=True)
request.num_computed_tokens = PROMPT - 1
manager.allocate_slots(request, 1)

first_key = PROMPT - WINDOW
assert manager.get_block_ids("0")[0][first_key // BLOCK] != 0, f"key {first_key} is in the null block"
