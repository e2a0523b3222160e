"""A run case's engine, started as the config suite starts one, and kept for each scenario that fits it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from vllm_harness.gpu.errors import Unsupported
from vllm_harness.inside.engine.config_stage import ServeCommand
from vllm_harness.inside.engine.front_end import FrontEnd
from vllm_harness.inside.engine.stages import Stages
from vllm_harness.inside.speculative.target import LOAD_FORMAT, SeededTarget
from vllm_harness.inside.statements import without_values
from vllm_harness.records.outcome import Outcome
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.speculative.case import RunCase

_LARGE_BATCH = 1 << 20  # tokens
_UNNEEDED = {"skip-tokenizer-init": True}


class Engine:
    """vLLM keeps global state, so a process can have only one."""

    load_format = LOAD_FORMAT

    def __init__(self, case: RunCase, command: ServeCommand) -> None:
        self._stages = Stages(
            case.engine_case().with_options({} if case.sampled else _UNNEEDED), command, self._give_weights
        )
        self.log = self._stages.log

    def start(self) -> Outcome:
        return dataclasses.replace(self._stages.attempt(), chosen=self._stages.choices())

    def attempt(self, job: Callable[[], Mapping[str, object]]) -> Outcome:
        return dataclasses.replace(self._stages.carry_on(job), chosen=self._stages.choices())

    def _give_weights(self, case: EngineCase, config: Any) -> Engine:
        if config.parallel_config.world_size > 1:
            raise Unsupported("the drafter is watched on one rank only")
        self.target = SeededTarget(case.target_json, config)
        self.target.register_loader()
        return self

    def run(self, front: FrontEnd) -> dict[str, object]:
        """The stages hand the engine over once it is up."""
        self.front, self.llm, self.config, self.seen = front, front.llm, front.config, front.seen
        self.scheduler, self.runner = front.core.scheduler, front.core.model_executor.runner
        self.speculator = self.runner.speculator
        self.vocab: int = self.config.model_config.get_vocab_size()
        self.max_length: int = self.config.model_config.max_model_len
        return {}

    def drafts_while_verifying(self) -> bool:
        """Return whether the target's own pass has rows that draft, before any draft of it is accepted."""
        most = getattr(
            self.config.speculative_config.speculator_config, "max_num_target_forward_tokens", None
        )
        return bool(most and most(_LARGE_BATCH, 1) > _LARGE_BATCH)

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
