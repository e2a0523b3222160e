"""On a T4, Gemma 2 cannot start with default options."""

import tempfile

from transformers import Gemma2Config
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    model = tempfile.mkdtemp()
    config = Gemma2Config(
        architectures=["Gemma2ForCausalLM"],
        dtype="bfloat16",
        num_hidden_layers=1,
        hidden_size=256,
        intermediate_size=256,
        vocab_size=1024,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
    )
    config.save_pretrained(model)
    small = {"max_model_len": 256, "max_num_seqs": 4, "enforce_eager": True}
    llm = LLM(model, load_format="dummy", skip_tokenizer_init=True, **small)
    llm.generate({"prompt_token_ids": [5] * 20}, SamplingParams(max_tokens=3))
