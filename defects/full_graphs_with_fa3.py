"""On an H100, cudagraph_mode FULL gives wrong log-probabilities while decoding, if heads are of size 64."""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    torch.manual_seed(0)
    config = LlamaConfig(
        num_hidden_layers=1,
        hidden_size=256,
        intermediate_size=256,
        vocab_size=1024,
        num_attention_heads=4,
        initializer_range=0.1,
    )
    reference = LlamaForCausalLM(config)
    reference.save_pretrained(model := tempfile.mkdtemp())
    graphs = {"cudagraph_mode": "FULL", "mode": 0, "cudagraph_capture_sizes": [4]}
    small = {"max_model_len": 256, "max_num_seqs": 2, "skip_tokenizer_init": True}
    llm = LLM(model, dtype="float16", compilation_config=graphs, **small)
    prompt = list(range(10, 30))
    (answer,) = llm.generate(
        {"prompt_token_ids": prompt}, SamplingParams(max_tokens=4, temperature=0, logprobs=0)
    )[0].outputs
    expected = (
        reference(torch.tensor([prompt + answer.token_ids]))
        .logits[0, len(prompt) - 1 :]
        .detach()
        .log_softmax(1)
    )
    rows = zip(answer.token_ids, answer.logprobs, expected, strict=False)
    error = max(abs(own[token].logprob - right[token].item()) for token, own, right in rows)
    assert error < 0.1, f"a log-probability is off by {error:.1f}"
