"""On an H100, an fp8_e5m2 KV cache kills the engine as it starts."""

import tempfile

from transformers import LlamaConfig
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    model = tempfile.mkdtemp()
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        num_hidden_layers=1,
        hidden_size=256,
        intermediate_size=256,
        vocab_size=1024,
        num_attention_heads=2,
        head_dim=128,
    )
    config.save_pretrained(model)
    small = {"max_model_len": 256, "max_num_seqs": 4, "enforce_eager": True}
    llm = LLM(model, kv_cache_dtype="fp8_e5m2", load_format="dummy", skip_tokenizer_init=True, **small)
    llm.generate({"prompt_token_ids": [5] * 20}, SamplingParams(max_tokens=1))
