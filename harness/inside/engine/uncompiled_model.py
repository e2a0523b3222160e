"""A model with no torch.compile'd submodule, as a newly contributed one often is."""

from __future__ import annotations

from typing import Any

from vllm.model_executor.models.llama import LlamaForCausalLM, LlamaModel


class _PlainLlamaModel(LlamaModel):  # type: ignore[misc]
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.do_not_compile = True  # what the compile decorator itself sets on a model that it skips


class UncompiledForCausalLM(LlamaForCausalLM):  # type: ignore[misc]
    def _init_model(self, vllm_config: Any, prefix: str = "", **kwargs: Any) -> Any:
        return _PlainLlamaModel(vllm_config=vllm_config, prefix=prefix, **kwargs)
