"""With speculation, a hybrid model answers a prompt of one token wrongly if another request is running."""

import tempfile

import torch
from transformers import Qwen3NextConfig, Qwen3NextForCausalLM
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 1024, "num_hidden_layers": 2}
    heads = {
        "num_attention_heads": 2,
        "head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    layers = ["linear_attention", "full_attention"]
    config = Qwen3NextConfig(layer_types=layers, initializer_range=0.1, **sizes, **heads, **experts)
    Qwen3NextForCausalLM(config).bfloat16().save_pretrained(model := tempfile.mkdtemp())
    small = {"max_model_len": 256, "max_num_seqs": 4, "enforce_eager": True, "skip_tokenizer_init": True}
    llm = LLM(model, speculative_config={"method": "ngram", "num_speculative_tokens": 3}, **small)

    def second_logprob():
        (output,) = llm.generate(
            {"prompt_token_ids": [7]}, SamplingParams(max_tokens=2, temperature=0, logprobs=0)
        )[-1].outputs
        return output.logprobs[1][output.token_ids[1]].logprob

    alone = second_logprob()
    llm.llm_engine.add_request(
        "-1", {"prompt_token_ids": [5] * 9}, SamplingParams(max_tokens=40, ignore_eos=True)
    )
    llm.llm_engine.step()
    error = abs(second_logprob() - alone)
    assert error < 0.1, f"a log-probability is off by {error:.1f}"
