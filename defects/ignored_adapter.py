"""An adapter is ignored with no warning if --lora-target-modules leaves out all of its layers."""

import json
import logging.handlers
import os
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    model, adapter = tempfile.mkdtemp(), Path(tempfile.mkdtemp())
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        num_hidden_layers=1,
        hidden_size=256,
        intermediate_size=256,
        vocab_size=1024,
        num_attention_heads=2,
    )
    config.save_pretrained(model)
    (adapter / "adapter_config.json").write_text(
        json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]})
    )
    layer = "base_model.model.model.layers.0.mlp.down_proj"
    weights = {f"{layer}.lora_A.weight": torch.ones(8, 256), f"{layer}.lora_B.weight": torch.ones(256, 8)}
    save_file(weights, adapter / "adapter_model.safetensors")
    small = {"max_model_len": 256, "max_num_seqs": 4, "enforce_eager": True, "load_format": "dummy"}
    llm = LLM(model, enable_lora=True, lora_target_modules=["qkv_proj"], skip_tokenizer_init=True, **small)
    logging.getLogger("vllm.lora").addHandler(log := logging.handlers.BufferingHandler(1000))
    request = LoRARequest("mine", 42, str(adapter))
    llm.generate({"prompt_token_ids": [5] * 9}, SamplingParams(max_tokens=1), lora_request=request)
    assert any(record.levelno >= logging.WARNING and "adapter" in record.msg for record in log.buffer), (
        "no warning"
    )
