"""On two GPUs, a DSpark draft cannot run with draft_tensor_parallel_size 1."""

import tempfile

from transformers import Qwen3Config
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    model, draft = tempfile.mkdtemp(), tempfile.mkdtemp()
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 1024, "dtype": "bfloat16"}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    dspark = {"block_size": 5, "markov_rank": 16, "mask_token_id": 3, "target_layer_ids": [0]}
    Qwen3Config(architectures=["Qwen3ForCausalLM"], num_hidden_layers=2, **sizes).save_pretrained(model)
    Qwen3Config(architectures=["Qwen3DSparkModel"], num_hidden_layers=1, **sizes, **dspark).save_pretrained(
        draft
    )
    speculation = {
        "method": "dspark",
        "model": draft,
        "num_speculative_tokens": 5,
        "draft_tensor_parallel_size": 1,
    }
    small = {"max_model_len": 256, "max_num_seqs": 4, "enforce_eager": True, "load_format": "dummy"}
    llm = LLM(
        model, tensor_parallel_size=2, speculative_config=speculation, skip_tokenizer_init=True, **small
    )
    llm.generate({"prompt_token_ids": [5] * 20}, SamplingParams(max_tokens=3))
