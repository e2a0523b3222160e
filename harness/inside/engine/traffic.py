"""The requests of the `serve` stage: few, and between them of every kind that takes a path of its own."""

from __future__ import annotations

from typing import Any

from vllm_harness.inside.engine.adapters import write_adapter
from vllm_harness.inside.engine.front_end import FrontEnd
from vllm_harness.inside.errors import one_line

_LONGEST_PROMPT = 1200
_MAY_WRAP = 1 << 15  # tokens in a step, from which the rows of a wide model reach 2**31 elements
_SAMPLING = {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "min_p": 0.01, "seed": 1}
_PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1}


class Traffic:
    def __init__(self, front: FrontEnd) -> None:
        self._front, self._config = front, front.config
        self._count = 0
        self.refused: list[str] = []  # the front end may turn a request away, with a message

    def serve(self, *, briefly: bool = False) -> None:
        tasks = self._front.llm.get_supported_tasks()
        if self._config.model_config.runner_type == "pooling":
            self._pool(tasks)
        elif "generate" in tasks or "transcription" in tasks:
            self._generate(briefly)

    def _prompt(self, length: int) -> dict[str, Any]:
        """In shapes mode the model always says token 0, so a drafter that looks for repeats finds that."""
        model = self._config.model_config
        pattern = [0] * 6 + [token % model.get_vocab_size() for token in (7, 8)]
        length = min(length, max(1, model.max_model_len - 8))
        return {"prompt_token_ids": (pattern * length)[:length]}

    def _add(self, prompt: dict[str, Any], params: Any, **more: Any) -> None:
        self._count += 1
        try:
            self._front.llm.add_request(str(self._count), prompt, params, **more)
        except (ValueError, NotImplementedError) as error:
            self.refused.append(one_line(error)[:200])
        except Exception as error:
            if "Validation" not in type(error).__name__:
                raise
            self.refused.append(one_line(error)[:200])

    def _generate(self, briefly: bool) -> None:
        from vllm import SamplingParams

        def params(tokens: int, **sampling: Any) -> Any:
            return SamplingParams(max_tokens=tokens, ignore_eos=True, **{"temperature": 0} | sampling)

        front, scheduler = self._front, self._front.core.scheduler
        block = self._config.cache_config.block_size
        long = self._prompt(min(_LONGEST_PROMPT, max(70, block + 9)))
        self._add(self._prompt(6), params(6))
        front.step()
        if not briefly:
            self._add(long, params(2))
            self._add(self._prompt(14), params(4, logprobs=2, **_SAMPLING, **_PENALTIES))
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
            self._add(long, params(2))
            self._add(self._prompt(3), params(2, prompt_logprobs=1, logit_bias={1: 1.0}, min_tokens=1))
            self._add_extras(params(2))
            list(front.finish())
            self._largest_step(params(1))

    def _largest_step(self, params: Any) -> None:
        """The profile run is as large, but has neither attention nor an adapter."""
        config, runner = self._config, self._front.core.model_executor.runner
        length = min(config.scheduler_config.max_num_batched_tokens, config.model_config.max_model_len)
        if length >= _MAY_WRAP:
            adapter = write_adapter(config, runner) if config.lora_config else None
            self._add(self._prompt(length), params, lora_request=adapter)
            list(self._front.finish())

    def _pool(self, tasks: tuple[str, ...]) -> None:
        from vllm import PoolingParams

        for task in (task for task in tasks if task != "plugin"):
            for length in (1, 70):
                self._add(self._prompt(length), PoolingParams(task=task))
            self._add_extras(PoolingParams(task=task))
            list(self._front.finish())

    def _add_extras(self, params: Any) -> None:
        runner = self._front.core.model_executor.runner
        if self._config.lora_config and (adapter := write_adapter(self._config, runner)):
            self._add(self._prompt(9), params, lora_request=adapter)
        if prompt := self._with_an_image():
            self._add(prompt, params)

    def _with_an_image(self) -> dict[str, Any] | None:
        """Made by the model's own builder of dummy inputs, which knows its placeholders."""
        from PIL import Image

        processor = getattr(self._front.llm.renderer, "mm_processor", None)
        if processor is None or not processor.info.allowed_mm_limits.get("image"):
            return None
        text = processor.dummy_inputs.get_dummy_text({"image": 1})
        return {"prompt": text, "multi_modal_data": {"image": Image.new("RGB", (224, 224), "teal")}}
