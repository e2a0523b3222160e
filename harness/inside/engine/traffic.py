"""The requests of the `serve` stage: few, and between them of every kind that takes a path of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vllm_harness.gpu.errors import Unsupported
from vllm_harness.inside.engine.adapters import write_adapter
from vllm_harness.inside.engine.exercises import exercised
from vllm_harness.inside.engine.front_end import FrontEnd
from vllm_harness.inside.engine.media import CLIPS, prompt_with, send_clip
from vllm_harness.inside.engine.refusals import excuse_or_raise, is_a_refusal
from vllm_harness.strategies.engine.case import EngineCase

_NEEDED = ("plain", "long", "image")  # kinds of request that use no feature which a command could turn off
_LONGEST_PROMPT = 1200
_LONGEST_LIMIT = 1 << 13  # a longer prompt would take minutes
_MAY_WRAP = 1 << 15  # tokens in a step, from which the rows of a wide model reach 2**31 elements
_SAMPLING = {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "min_p": 0.01, "seed": 1}
_PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1}


class Traffic:
    def __init__(self, front: FrontEnd, case: EngineCase, adapters: Sequence[Any] = ()) -> None:
        """`adapters` are those that the command names."""
        self._front, self._config, self._case, self._adapters = front, front.config, case, adapters

    def serve(self, *, briefly: bool = False) -> None:
        tasks = self._front.llm.get_supported_tasks()
        if self._config.model_config.runner_type == "pooling":
            self._pool(tasks)
        elif "generate" in tasks and not self._config.model_config.is_encoder_decoder:
            self._generate(briefly)
        else:
            self._generate_for_an_encoder(briefly)

    def _generate_for_an_encoder(self, briefly: bool) -> None:
        """Such a model may well want audio or an image with each prompt."""
        try:
            self._generate(briefly)
        except Exception as error:
            if self._front.sent or not is_a_refusal(error):
                raise
            raise Unsupported("the case needs the model's own kind of prompt") from None

    def _prompt(self, length: int) -> dict[str, Any]:
        """In shapes mode the model always says token 0, so a drafter that looks for repeats finds that."""
        model = self._config.model_config
        pattern = [0] * 6 + [token % model.get_vocab_size() for token in (7, 8)]
        length = min(length, max(1, model.max_model_len - 8))
        return {"prompt_token_ids": (pattern * length)[:length]}

    def _add(self, kind: str, prompt: dict[str, Any], params: Any, **more: Any) -> None:
        try:
            self._front.add(kind, prompt, params, **more)
        except Exception as error:
            self._front.refused.append(excuse_or_raise(error, self._case, is_needed=kind in _NEEDED))

    def _generate(self, briefly: bool) -> None:
        from vllm import SamplingParams

        def params(tokens: int, **sampling: Any) -> Any:
            return SamplingParams(max_tokens=tokens, ignore_eos=True, **{"temperature": 0} | sampling)

        front, scheduler = self._front, self._front.core.scheduler
        block = self._config.cache_config.block_size
        long = self._prompt(min(_LONGEST_PROMPT, max(70, block + 9)))
        self._add("plain", self._prompt(6), params(6))
        front.step()
        if not briefly:
            self._add("long", long, params(2))
            self._add("sampled", self._prompt(14), params(4, logprobs=2, **_SAMPLING, **_PENALTIES))
        # As if other requests had used most of this step's budget, so that the long prompt is cut.
        budget, chunks = (
            scheduler.max_num_scheduled_tokens,
            self._config.scheduler_config.enable_chunked_prefill,
        )
        scheduler.max_num_scheduled_tokens = min(budget, max(40, block + 4)) if chunks else budget
        front.step()
        scheduler.max_num_scheduled_tokens = budget
        list(front.finish())
        if not briefly:
            self._add("long", long, params(2))
            self._add(
                "scored", self._prompt(3), params(2, prompt_logprobs=1, logit_bias={1: 1.0}, min_tokens=1)
            )
            self._add_extras(params(2))
            list(front.finish())
            self._uneven_step(params(1))
            self._largest_step(params(1))
            self._exercise(long, params(2))

    def _exercise(self, prompt: dict[str, Any], params: Any) -> None:
        limit = self._config.model_config.max_model_len
        if "longest-prompt" in self._case.exercises and 2 < limit <= _LONGEST_LIMIT:
            tokens = self._prompt(limit)["prompt_token_ids"]
            self._add("longest", {"prompt_token_ids": (tokens * limit)[: limit - 2]}, params)
            self._front.seen["longest-prompt"] += len(list(self._front.finish()))
        for name in self._case.exercises:
            if name in CLIPS:
                send_clip(self._front, self._case, name, params)
            with exercised(self._front, name) as is_possible:
                if is_possible:
                    self._add("long", prompt, params)
                    list(self._front.finish())

    def _uneven_step(self, params: Any) -> None:
        """Data-parallel ranks pad their batches to one size, unless one of them is too large for a graph."""
        if self._config.parallel_config.data_parallel_size > 1:
            length = (self._config.compilation_config.max_cudagraph_capture_size or 0) + 2
            self._front.llm.reset_prefix_cache()
            self._add("long", self._prompt(min(_LONGEST_PROMPT, length)), params)
            list(self._front.finish())

    def _largest_step(self, params: Any) -> None:
        """The profile run is as large, but has neither attention nor an adapter."""
        config, runner = self._config, self._front.core.model_executor.runner
        length = min(config.scheduler_config.max_num_batched_tokens, config.model_config.max_model_len)
        if length >= _MAY_WRAP:
            adapter = write_adapter(config, runner) if config.lora_config else None
            self._add("largest", self._prompt(length), params, lora_request=adapter)
            list(self._front.finish())

    def _pool(self, tasks: tuple[str, ...]) -> None:
        from vllm import PoolingParams

        for task in (task for task in tasks if task != "plugin"):
            for length in (1, 70):
                self._add(task, self._prompt(length), PoolingParams(task=task))
            self._add_extras(PoolingParams(task=task))
            list(self._front.finish())

    def _add_extras(self, params: Any) -> None:
        runner = self._front.core.model_executor.runner
        if self._config.lora_config and (adapter := write_adapter(self._config, runner)):
            self._add("adapter", self._prompt(9), params, lora_request=adapter)
        for named in self._adapters:
            self._add("named adapter", self._prompt(9), params, lora_request=named)
            self._front.seen["requests with a named adapter"] += 1
        if prompt := prompt_with(self._front, "image"):
            self._add("image", prompt, params)
