"""Serves a case's requests with their features, and gathers the breaches."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vllm_harness.gpu.errors import Unsupported
from vllm_harness.gpu.patching import replace, returning
from vllm_harness.inside.engine.refusals import excuse_or_raise
from vllm_harness.inside.engine.values.breaches import Breach
from vllm_harness.inside.engine.values.heads import logits_head
from vllm_harness.inside.engine.values.precision import FACTOR, Precision
from vllm_harness.inside.engine.values.reference import Expected, NoReference, Reference
from vllm_harness.inside.engine.values.sampling import choices, endings, logprobs
from vllm_harness.inside.engine.values.sampling.asks import Ask, Resolver
from vllm_harness.inside.engine.values.sampling.replies import Completion, Listed, Reply
from vllm_harness.inside.engine.values.serving import Serving
from vllm_harness.records.facts.values import Answer, BreachOfFeature
from vllm_harness.strategies.engine.grammars import GRAMMARS
from vllm_harness.strategies.engine.sampling import Sampling

# Causes come before their symptoms, since only the first breach of a request is reported.
_ORACLES = (
    choices.obeys_masks,
    endings.ends_where_asked,
    endings.follows_its_grammar,
    choices.greedy_takes_the_best,
    choices.obeys_filters,
    endings.text_is_its_tokens,
    logprobs.logprobs_are_the_models,
)
_PASSED_ON = (
    *("temperature", "top_k", "top_p", "min_p", "n", "min_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("logprobs", "prompt_logprobs", "include_stop_str_in_output"),
)
_SEEDS = 8


def breaches_of(replies: Sequence[Reply]) -> Iterator[Breach]:
    """`replies` are all those to one request."""
    if replies[0].ask.sampling.beams:
        yield from choices.beams_are_likely(replies)
        return
    yield from (breach for oracle in _ORACLES for reply in replies for breach in oracle(reply))
    if len(replies) != (wanted := replies[0].ask.sampling.n):
        yield Breach("n", f"there are {len(replies)} completions, where n={wanted}")
    yield from choices.filters_leave_enough(replies)
    yield from choices.draws_fit_the_temperature(replies)


class FeatureServing:
    def __init__(
        self,
        serving: Serving,
        plain: Sequence[Answer],
        reference: Reference,
        precision: Precision,
        tolerance: float,
    ) -> None:
        """`plain` are the answers with no feature. `tolerance` is the least that is allowed a logit."""
        self._serving, self._front = serving, serving.front
        self._reference, self._precision, self._tolerance = reference, precision, tolerance
        self._resolver = Resolver(self._front.config, self._front.llm.tokenizer, serving.vocabulary)
        self._asks = []
        for number, request in enumerate(serving.requests):
            prompt = serving.prompt(number)
            answer = plain[number]["text"][len(prompt) :]
            self._asks.append(self._resolver.ask(request, prompt, answer, serving.new_tokens(number)))
        self.judged = collections.Counter[str]()  # requests, by feature
        self.answered = 0

    def breaches(self) -> Iterator[BreachOfFeature]:
        names = dict[int, str | None]()
        served = self._serving.on_schedule(lambda at: names.setdefault(at, self._add(at, self._asks[at])))
        for number, ask in enumerate(self._asks):
            if ask.sampling.beams:
                completions = self._beams(number, ask)
            elif served[number] and served[number][-1].finished:
                completions = _joined(served[number])
            else:
                if names[number] and not self._serving.requests[number].aborted:
                    message = "the engine is idle, and no output says that the request has ended"
                    yield Breach("max_tokens", message).of_request(number)
                continue
            self.answered += bool(completions)
            self.judged.update(list(ask.sampling.features()) if completions else ())
            if completions and (breach := next(self._together_and_alone(number, completions), None)):
                yield breach.of_request(number)

    def _together_and_alone(self, number: int, together: list[Completion]) -> Iterator[Breach]:
        """vLLM skips what no request of a batch needs, and has fused samplers that only some batches take."""
        ask, weigh = self._asks[number], functools.cache(functools.partial(self._weigh, number))
        yield from self._judge(ask, together, weigh)
        is_seeded = ask.sampling.seed and ask.sampling.temperature
        if ask.sampling.beams or not (is_seeded or (ask.sampling.features() and len(self._asks) > 1)):
            return
        alone = self._alone(number, ask)
        for breach in self._judge(ask, alone, weigh):
            yield breach._replace(message=f"with no other request in the batch, {breach.message}")
        if is_seeded:
            batches = together, self._in_company(number, [ask])[0]
            if any([item.tokens for item in alone] != [item.tokens for item in own] for own in batches):
                yield from self._seeds_differ(number, ask)

    def _judge(
        self, ask: Ask, completions: list[Completion], weigh: Callable[..., tuple[Expected, float]]
    ) -> Iterator[Breach]:
        replies, size = [], self._front.config.model_config.get_vocab_size()
        for completion in completions:
            if not all(0 <= token < size for token in completion.tokens):
                yield Breach(
                    "max_tokens", f"the answer has tokens outside the vocabulary: {completion.tokens}"
                )
                return
            expected, error = weigh(*ask.prompt, *completion.tokens)
            tied = frozenset(expected.tied.nonzero()[:, 0].tolist())
            replies.append(Reply(ask, completion, expected.rows, error, self._resolver.decode, tied))
        is_held = any(reply.grammar_start() < len(reply.completion.tokens) for reply in replies)
        self._front.seen["structured answers"] += is_held
        self._front.seen["structured answers after reasoning"] += is_held and ask.end_of_reasoning is not None
        yield from breaches_of(replies) if replies else [Breach("n", "there is no completion")]

    def _weigh(self, number: int, *text: int) -> tuple[Expected, float]:
        """Return the reference's logits for a request's text, and their error."""
        adapter = self._serving.adapter_folder(number)
        try:
            expected = self._reference.expect(list(text), self._precision, logits_head, adapter)
        except NoReference as reason:
            raise Unsupported(f"there is no reference for a sampled answer: {reason}") from None
        errors = expected.error[~expected.tied].tolist()
        return expected, max([self._tolerance, *(FACTOR * error for error in errors)]) / 2

    def _alone(self, number: int, ask: Ask) -> list[Completion]:
        self._add(number, ask)
        return _joined(self._outputs())

    def _in_company(self, number: int, asks: Sequence[Ask]) -> list[list[Completion]]:
        """Serve them beside a request that would take a fused sampler, which knows no seeds."""
        self._add(number, Ask(asks[0].prompt, asks[0].max_tokens, Sampling(temperature=1.0, top_k=2)))
        names, outputs = [self._add(number, ask) for ask in asks], self._outputs()
        return [_joined([item for item in outputs if item.request_id == name]) for name in names]

    def _outputs(self) -> list[Any]:
        outputs = []
        while self._front.llm.has_unfinished_requests():
            outputs += self._front.step()
        return outputs

    def _seeds_differ(self, number: int, like: Ask) -> Iterator[Breach]:
        """Rounding differs with the batch, and now and then tips a draw. It does not tip nearly all of many.

        Which positions are drafted depends on the batch too, so with speculation only the first token counts.
        """
        length = min(like.max_tokens, 1 if self._front.config.speculative_config else 2)
        asks = [Ask(like.prompt, length, Sampling(temperature=2.0, seed=1 + at)) for at in range(_SEEDS)]
        pairs = zip(asks, self._in_company(number, asks), strict=True)
        differing = sum(self._alone(number, ask)[0].tokens != together[0].tokens for ask, together in pairs)
        if differing >= _SEEDS - 2:
            yield Breach("seed", f"{differing} of {_SEEDS} seeds give other tokens alone than in a batch")

    def _add(self, number: int, ask: Ask) -> str | None:
        if ask.sampling.beams:
            return None
        with self._excusing():
            prompt, adapter = {"prompt_token_ids": ask.prompt}, self._serving.adapter(number)
            return self._front.add("sampled", prompt, self._params(ask), lora_request=adapter)
        return None

    @contextlib.contextmanager
    def _excusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._front.refused.append(excuse_or_raise(error, self._serving.case, is_needed=False))

    def _params(self, ask: Ask) -> Any:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

        sampling, grammar = ask.sampling, ask.sampling.grammar
        return SamplingParams(
            **{name: getattr(sampling, name) for name in _PASSED_ON},
            seed=sampling.seed or None,
            max_tokens=ask.max_tokens,
            ignore_eos=sampling.eos == "ignored",
            logit_bias=ask.bias or None,
            allowed_token_ids=ask.allowed or None,
            bad_words=self._resolver.bad_words(ask) or None,
            stop_token_ids=ask.stop_tokens or None,
            stop=ask.stop_strings or None,
            structured_outputs=StructuredOutputsParams(**{grammar: GRAMMARS[grammar].source})
            if grammar
            else None,
            output_kind=RequestOutputKind.DELTA if sampling.streamed else RequestOutputKind.FINAL_ONLY,
        )

    def _beams(self, number: int, ask: Ask) -> list[Completion]:
        """Beam search lies in the LLM class, which is given the engine that is already up."""
        from vllm import LLM
        from vllm.sampling_params import BeamSearchParams

        engine = self._front.llm
        if engine.tokenizer is None:
            return []
        replace(type(engine), "from_engine_args", returning(engine))
        llm = LLM(self._front.config.model_config.model)
        params = BeamSearchParams(beam_width=ask.sampling.beams, max_tokens=ask.max_tokens, ignore_eos=True)
        with self._excusing():
            (output,) = llm.beam_search(
                [{"prompt_token_ids": ask.prompt}], params, self._serving.adapter(number)
            )
            return [
                Completion(list(beam.tokens[len(ask.prompt) :]), cumulative_logprob=beam.cum_logprob)
                for beam in output.sequences
            ]
        return []


def _joined(outputs: Sequence[Any]) -> list[Completion]:
    """Return a request's completions, from its deltas or its one last output."""
    completions = collections.defaultdict[int, Completion](Completion)
    for output in outputs:
        for part in output.outputs:
            whole = completions[part.index]
            whole.tokens += part.token_ids
            whole.text += part.text
            whole.logprobs += map(_listed, part.logprobs or ())
            whole.finish_reason, whole.stop_reason = part.finish_reason, part.stop_reason
            whole.cumulative_logprob = part.cumulative_logprob
    scored: Any = next((output.prompt_logprobs for output in outputs if output.prompt_logprobs), [])
    for whole in completions.values():
        whole.prompt_logprobs = [_listed(row) for row in list(scored)[1:]]
    return [completions[index] for index in sorted(completions)]


def _listed(row: dict[int, Any] | None) -> Listed:
    return {token: (entry.logprob, entry.rank) for token, entry in (row or {}).items()}
