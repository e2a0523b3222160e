"""On an L40S, an MLA model cannot start with an fp8 KV cache."""

import tempfile

from transformers import DeepseekV3Config
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    model = tempfile.mkdtemp()
    config = DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"],
        dtype="bfloat16",
        num_hidden_layers=1,
        hidden_size=256,
        intermediate_size=256,
        vocab_size=1024,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=256,
        kv_lora_rank=512,
    )
    config.save_pretrained(model)
    small = {"max_model_len": 256, "max_num_seqs": 4, "enforce_eager": True}
    llm = LLM(model, kv_cache_dtype="fp8", load_format="dummy", skip_tokenizer_init=True, **small)
    llm.generate({"prompt_token_ids": [5] * 20}, SamplingParams(max_tokens=3))
