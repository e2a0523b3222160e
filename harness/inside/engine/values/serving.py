"""Serves a case's requests through vLLM's front end, which is all that the answers rest on."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vllm_harness.gpu.errors import Unsupported
from vllm_harness.inside.engine.adapters import write_adapter
from vllm_harness.inside.engine.front_end import FrontEnd
from vllm_harness.inside.engine.refusals import excuse_or_raise
from vllm_harness.inside.engine.values.breaches import Breach, miscount
from vllm_harness.records.facts.values import Answer, BreachOfFeature, Row
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.requests import USUAL_REQUESTS, ordinary_tokens

_LIKELIEST = 8
_ELEMENTS = 128  # of a pooled vector


def _row(values: dict[int, float]) -> Row:
    return {str(key): value if math.isfinite(value) else None for key, value in values.items()}


def _entries(logprobs: Sequence[Any] | None) -> int:
    return sum(map(bool, logprobs or ()))


class Serving:
    def __init__(self, front: FrontEnd, case: EngineCase) -> None:
        requests, model = case.requests or USUAL_REQUESTS, front.config.model_config
        self.front, self.case, self.requests = front, case, requests
        self.breaches: list[BreachOfFeature] = []  # answers with a wrong number of tokens or of entries
        tasks = front.llm.get_supported_tasks()
        self.task = next((task for task in ("generate", "embed", "classify") if task in tasks), "")
        if not self.task or model.is_encoder_decoder:
            raise Unsupported(
                "the run stage judges decoders that generate, and models that embed or classify"
            )
        if self.task == "generate" and (model.logprobs_mode != "raw_logprobs" or not model.max_logprobs):
            raise Unsupported("the run stage needs raw log-probabilities")
        self._likeliest = min(_LIKELIEST, model.max_logprobs % 2**31)
        self.vocabulary = ordinary_tokens(model.hf_config.to_json_string(), model.get_vocab_size())
        self._longest = model.max_model_len - 1  # so that the whole text can be scored
        numbers = {request.adapter for request in requests} - {0} if front.config.lora_config else set()
        runner = front.core.model_executor.runner
        self._adapters = {number: write_adapter(front.config, runner, number) for number in sorted(numbers)}
        front.refused += [
            f"adapter {number} was left out, since the engine has no layer that takes it"
            for number, adapter in self._adapters.items()
            if adapter is None
        ]

    def adapter(self, number: int) -> Any:
        return self._adapters.get(self.requests[number].adapter)

    def adapter_folder(self, number: int) -> str:
        return getattr(self.adapter(number), "lora_path", "")

    def on_schedule(self, add: Callable[[int], str | None]) -> list[list[Any]]:
        """Return each request's outputs. It arrives, and is aborted, at its own step, unless `add` fails."""
        llm, names = self.front.llm, dict[int, str | None]()
        outputs = collections.defaultdict[str | None, list[Any]](list)
        last = max(request.arrives for request in self.requests)
        for step in itertools.count():
            for number, request in enumerate(self.requests):
                if step == request.arrives:
                    names[number] = add(number)
                elif (
                    request.aborted and step == request.arrives + request.aborted and (name := names[number])
                ):
                    self.front.abort(name)
            if llm.has_unfinished_requests():
                for output in self.front.step():
                    outputs[output.request_id].append(output)
            elif step >= last:
                break
        return [outputs[names[number]] for number in range(len(self.requests))]

    def together(self) -> list[Answer]:
        served = self.on_schedule(lambda number: self._add(number, self.prompt(number)))
        outputs = [own[-1] if own else None for own in served]
        for number, output in enumerate(outputs) if self.task == "generate" else ():
            self.breaches += [breach.of_request(number) for breach in self._wrong_lengths(number, output)]
        return [self._answer(self.prompt(number), output) for number, output in enumerate(outputs)]

    def _wrong_lengths(self, number: int, output: Any) -> Iterator[Breach]:
        """Nothing but its length ends a plain answer, and each token has its log-probabilities."""
        length, wanted = len(output.outputs[0].token_ids) if output else 0, self.new_tokens(number)
        if length != wanted and not self.requests[number].aborted:
            yield Breach("max_tokens", f"the answer has {length} tokens, where max_tokens={wanted}")
        if output:
            yield from miscount("logprobs", _entries(output.outputs[0].logprobs), length)

    def alone(self, number: int) -> Answer:
        self.front.llm.reset_prefix_cache()
        return self.again(number)

    def again(self, number: int) -> Answer:
        self._add(number, prompt := self.prompt(number))
        return self._answer(prompt, *self.front.finish())

    def in_one_prefill(self, texts: Sequence[list[int]]) -> list[Answer]:
        """Return the score of each text, or none if the command rules out prompt logprobs."""
        self.front.llm.reset_prefix_cache()
        names = [self._add(number, text, scoring=True) for number, text in enumerate(texts)]
        outputs = {output.request_id: output for output in self.front.finish()}
        pairs = list(zip(texts, names, strict=True)) if all(names) else []
        for number, (text, name) in enumerate(pairs):
            breaches = miscount("prompt_logprobs", _entries(outputs[name].prompt_logprobs), len(text) - 1)
            self.breaches += [breach.of_request(number) for breach in breaches]
        return [self._answer(text, outputs[name]) for text, name in pairs]

    def with_an_image(self, prompt: dict[str, Any]) -> Answer:
        from vllm import SamplingParams

        params = SamplingParams(
            temperature=0, max_tokens=2, logprobs=self._likeliest, ignore_eos=True, detokenize=False
        )
        self.front.add("image", prompt, params)
        (output,) = self.front.finish()
        return self._answer(list(output.prompt_token_ids), output)

    def new_tokens(self, number: int) -> int:
        return int(max(1, min(self.requests[number].new, self._longest - len(self.prompt(number)))))

    def prompt(self, number: int) -> list[int]:
        request = self.requests[number]
        return request.text(number, self.vocabulary)[: max(1, self._longest - request.new)]

    def _add(self, number: int, prompt: list[int], *, scoring: bool = False) -> str:
        from vllm import PoolingParams, SamplingParams

        request = self.requests[number]
        if self.task != "generate":
            params = PoolingParams(task=self.task)
        elif scoring:
            params = SamplingParams(
                temperature=0, max_tokens=1, prompt_logprobs=self._likeliest, detokenize=False
            )
        else:
            params = SamplingParams(
                temperature=0,
                max_tokens=self.new_tokens(number),
                logprobs=self._likeliest,
                allowed_token_ids=self.vocabulary[: request.alphabet] or None,
                ignore_eos=True,
                detokenize=False,
            )
        kind, adapter = "scored" if scoring else self.task, self.adapter(number)
        try:
            return self.front.add(kind, {"prompt_token_ids": prompt}, params, lora_request=adapter)
        except Exception as error:
            self.front.refused.append(excuse_or_raise(error, self.case, is_needed=not scoring))
            return ""

    def _likeliest_of(self, row: dict[int, Any]) -> Row:
        """vLLM lists the text's own token too, however unlikely."""
        listed = sorted(row, key=lambda token: -row[token].logprob)[: self._likeliest]
        return _row({token: row[token].logprob for token in listed})

    def _answer(self, prompt: list[int], output: Any) -> Answer:
        if output is None:
            return Answer(text=prompt, rows={})
        if self.task != "generate":
            pooled = output.outputs.data.flatten()[:_ELEMENTS].tolist()
            return Answer(text=prompt, rows={str(len(prompt) - 1): _row(dict(enumerate(pooled)))})
        completion = output.outputs[0]
        scored = output.prompt_logprobs is not None
        text = prompt if scored else [*prompt, *completion.token_ids]
        listed = output.prompt_logprobs[1:] if scored else completion.logprobs or ()
        positions = range(0 if scored else len(prompt) - 1, len(text) - 1)
        rows = {str(at): self._likeliest_of(row) for at, row in zip(positions, listed, strict=False) if row}
        return Answer(text=text, rows=rows)
