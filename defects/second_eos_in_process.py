"""With the engine core in this process, an EOS that only the generation config names ends no answer."""

import os
import tempfile

from transformers import GenerationConfig, LlamaConfig
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # it passes with "1"
    model = tempfile.mkdtemp()
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 1024}
    LlamaConfig(architectures=["LlamaForCausalLM"], num_hidden_layers=1, **sizes).save_pretrained(model)
    GenerationConfig(eos_token_id=[1, 106]).save_pretrained(model)
    small = {"max_model_len": 256, "max_num_seqs": 4, "enforce_eager": True, "load_format": "dummy"}
    llm = LLM(model, dtype="float16", skip_tokenizer_init=True, **small)
    params = SamplingParams(max_tokens=5, temperature=0, logit_bias={106: 100})
    (output,) = llm.generate({"prompt_token_ids": [5] * 9}, params)
    tokens = output.outputs[0].token_ids
    assert tokens == [106], f"the answer goes on after its EOS: {tokens}"
