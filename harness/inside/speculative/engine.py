"""Starts vLLM's own engine for a run case, in this process."""

from __future__ import annotations

import functools
from typing import Any

import torch

from vllm_harness.inside.engine.model_folders import model_folder
from vllm_harness.inside.handler import Unsupported
from vllm_harness.inside.speculative.reference import Reference
from vllm_harness.inside.speculative.weights import LOAD_FORMAT, register_loader
from vllm_harness.inside.statements import without_values
from vllm_harness.strategies.command_line import to_words
from vllm_harness.strategies.engine.case import DRAFT_OPTION
from vllm_harness.strategies.speculative.case import PLAIN_OPTIONS, RunCase

# Exact arithmetic, no compiler and no tokenizer. A case cannot change these.
_FIXED_OPTIONS = {
    "dtype": "float32",
    "enforce-eager": True,
    "compilation-config.custom_ops": ["none"],
    "attention-backend": "TRITON_ATTN",
    "kv-cache-memory-bytes": 1 << 28,  # only a ceiling, since the number of blocks is given
    "gpu-memory-utilization": 0.05,  # so that several workers can share a real GPU
    "skip-tokenizer-init": True,
    "disable-log-stats": True,
    "load-format": LOAD_FORMAT,
}


@functools.cache
def argument_parser() -> Any:
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return EngineArgs.add_cli_args(FlexibleArgumentParser(exit_on_error=False))


def _arguments(case: RunCase) -> list[str]:
    options = PLAIN_OPTIONS | case.options | _FIXED_OPTIONS | {"model": model_folder("target", case.model)}
    if case.draft is not None:
        options[DRAFT_OPTION] = model_folder("draft", case.draft)
    return to_words(options)


class Engine:
    """vLLM keeps global state, so a process can have only one."""

    def __init__(self, case: RunCase) -> None:
        from vllm import EngineArgs, LLMEngine

        self.reference = Reference(case.model)
        register_loader(self.reference.weights())
        self.llm = LLMEngine.from_engine_args(
            EngineArgs.from_cli_args(argument_parser().parse_args(_arguments(case)))
        )
        core = self.llm.engine_core.engine_core
        self.config = core.vllm_config
        self.scheduler = core.scheduler
        self.runner = core.model_executor.driver_worker.worker.model_runner
        self.speculator = self.runner.speculator
        self.vocab: int = self.config.model_config.get_vocab_size()
        self.max_length: int = self.config.model_config.max_model_len

    def chosen(self) -> dict[str, str]:
        speculator = {"speculator": type(self.speculator).__name__} if self.speculator else {}
        return {"runner": "V2", "backend": "TRITON_ATTN", "graph_mode": "NONE", **speculator}

    def kv_caches(self) -> list[torch.Tensor]:
        layers = self.config.compilation_config.static_forward_context.values()
        return [layer.kv_cache for layer in layers if torch.is_tensor(getattr(layer, "kv_cache", None))]

    def scramble_kv_cache(self, seed: int) -> None:
        """Leave it as earlier requests would have: whoever reads a slot before writing it gets noise."""
        generator = torch.Generator().manual_seed(seed)
        with torch.inference_mode():
            for cache in self.kv_caches():
                cache.copy_(torch.randn(cache.shape, generator=generator))

    def sample_as_target(self, logits: torch.Tensor, slot: int, position: int) -> int:
        """A draw with the temperature and the noise that the target's token after `position` will have."""
        from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

        state, device = self.runner.sampler.sampling_states, self.runner.device
        slots, positions = torch.tensor([[slot], [position]], device=device)
        arguments = (logits[None].to(device), slots, state.temperature.gpu, state.seeds.gpu, positions)
        return int(gumbel_sample(*arguments, apply_temperature=True, is_drafting=False))

    def add_request(
        self, name: str, prompt: list[int], cache_salt: str | None = None, **sampling: Any
    ) -> str:
        """Returns the id by which the scheduler and the model runner know the request."""
        from vllm import SamplingParams
        from vllm.inputs import tokens_input

        inputs = tokens_input(prompt, cache_salt=cache_salt)
        try:
            return str(self.llm.add_request(name, inputs, SamplingParams(detokenize=False, **sampling)))
        except ValueError as error:
            raise Unsupported(f"vLLM refuses a request of the case: {without_values(str(error))}") from None
