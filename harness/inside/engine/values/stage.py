"""Gives the engine its weights, serves the requests three ways, and measures how far the answers differ."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_harness.gpu import installed
from vllm_harness.gpu.errors import Unsupported
from vllm_harness.inside.engine.exercises import exercised
from vllm_harness.inside.engine.front_end import FrontEnd
from vllm_harness.inside.engine.traffic import prompt_with_an_image
from vllm_harness.inside.engine.values import layers, weights
from vllm_harness.inside.engine.values.freed_blocks import poison_freed_blocks
from vllm_harness.inside.engine.values.precision import FACTOR, Precision
from vllm_harness.inside.engine.values.reference import Expected, NoReference, Reference, image_head
from vllm_harness.inside.engine.values.sampling.serving import FeatureServing
from vllm_harness.inside.engine.values.serving import Serving
from vllm_harness.inside.engine.values.unfilled import UNFILLED
from vllm_harness.kernels.sketches import sketch
from vllm_harness.records.facts.outputs import Sketch
from vllm_harness.records.facts.values import (
    BETWEEN_RUNS,
    NOT_FINITE,
    Answer,
    BreachOfFeature,
    Gap,
    Ran,
    Row,
    distance,
    distances,
    widest,
)
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.strategies.engine.requests import have_features
from vllm_harness.strategies.models.case import ModelCase
from vllm_harness.strategies.models.parts import missing_parts

_FINEST_STEP = 1e-5  # sums in float32 differ by about as much, with their order


class RunStage:
    """Made before the engine starts."""

    load_format = "auto"

    def __init__(self, case: EngineCase, config: Any) -> None:
        self._case, self._config = case, config
        self._reference: Reference | None = None
        self._no_reference, self._model = "", None
        self._seen: layers.Outputs = {}
        self._checkpoint = Path(case.real_weights) if case.real_weights else None
        overrides = config.model_config.hf_overrides
        try:
            if isinstance(case, ModelCase) and not case.has_reference:
                raise NoReference("the case is only for comparison with a base")
            settings = case.target_json | (overrides if isinstance(overrides, dict) else {})
            reference = Reference(settings, self._checkpoint)
            self._checkpoint = self._checkpoint or reference.write_checkpoint(Path("checkpoint").absolute())
            self._reference = reference
        except NoReference as reason:
            self._no_reference = str(reason)
        weights.load_from(self._checkpoint, self._watch)

    def _watch(self, model: Any) -> None:
        self._model = model
        if installed() and not self._case.traced:  # Dynamo would trace the hooks
            list(layers.watch_outputs(model, self._seen))

    def _taken(self) -> layers.Outputs:
        seen = dict(self._seen)
        self._seen.clear()
        return seen

    def run(self, front: FrontEnd) -> Ran:
        if gpu := installed():
            poison_freed_blocks(front.core)
        serving = Serving(front, self._case)
        answers, seen_together = serving.together(), self._taken()
        generates = serving.task == "generate"
        scored = serving.in_one_prefill([answer["text"] for answer in answers]) if generates else []
        seen_in_prefill = self._taken()
        expected = self._expect(serving, answers)
        tied = [item.tied.nonzero()[:, 0].tolist() for item in expected] or [[] for _ in answers]
        tolerance = self._tolerance(expected) if expected else _half_of_unrelated(scored or answers)
        between, gaps = BETWEEN_RUNS * tolerance if expected else tolerance, {}

        def against_reference(given: list[Answer], seen: layers.Outputs) -> Gap:
            gap = widest(dict(enumerate(map(_errors, given, expected))), tolerance)
            if gap["size"] > tolerance:
                item = expected[gap["request"]]
                judged = ~item.tied & (torch.arange(len(item.tied)) <= gap["position"])
                gap["layer"] = layers.first_to_part(seen, *item.outputs, judged, FACTOR)
            return gap

        if expected:
            both = against_reference(answers, seen_together), against_reference(scored, seen_in_prefill)
            gaps["reference"] = max(both, key=lambda gap: gap["size"])
            gaps["reference"]["rows"] = sum(gap["rows"] for gap in both)
        if generates:
            gaps["prefill"] = widest(dict(enumerate(map(distances, answers, scored, tied))), between)
            free = {
                at: _regrets(item) for at, item in enumerate(answers) if not serving.requests[at].alphabet
            }
            gaps["greedy"] = widest(free, tolerance)
        if len(answers) > 1:
            suspect = max(gaps.values(), key=lambda gap: gap["size"] - gap["allowed"], default={"request": 0})
            at = suspect["request"]
            gaps["alone"] = widest({at: distances(answers[at], serving.alone(at), tied[at])}, between)
        with_image = self._image(serving, gaps, tolerance) if generates else []
        features = self._features(serving, answers, tolerance) if expected and generates else None
        breaches = (
            [*_cut_short(serving, answers), *(features.breaches() if features else ())] if generates else []
        )
        gaps |= self._exercise(serving, tied, between)
        misuses = sorted(gpu.log.misuses) if gpu else []
        for gap in gaps.values():
            gap["layer"] = gaps["reference"]["layer"] if expected else ""
            gap["where"] = layers.place_of(self._model, gap["layer"], in_attention=bool(misuses))
        return Ran(
            answers=answers,
            gaps=gaps,
            tolerance=tolerance,
            tied=tied,
            unfilled=UNFILLED,
            no_reference=self._no_reference,
            misuses=misuses,
            outputs=self._outputs(serving, answers, seen_together, with_image),
            breaches=breaches,
            features=dict(features.judged) if features else {},
        )

    def _features(self, serving: Serving, plain: list[Answer], tolerance: float) -> FeatureServing | None:
        reference, precision = self._reference, Precision.of(self._config)
        if not (reference and precision and have_features(serving.requests)):
            return None

        def weigh(number: int, text: list[int]) -> tuple[Expected, float]:
            self._seen.clear()
            try:
                expected = reference.expect(text, precision, _logits, serving.adapter_folder(number))
            except NoReference as reason:
                raise Unsupported(f"there is no reference for a sampled answer: {reason}") from None
            errors = expected.error[~expected.tied].tolist()
            return expected, max([tolerance, *(FACTOR * error for error in errors)]) / 2

        return FeatureServing(serving, plain, weigh)

    def _exercise(self, serving: Serving, tied: list[list[int]], allowed: float) -> dict[str, Gap]:
        """The request that is repeated has an adapter if any does, and a prefix that can be cached."""
        gaps, numbers = dict[str, Gap](), range(len(serving.requests))
        at = max(numbers, key=lambda at: (bool(serving.adapter(at)), serving.requests[at].prompt))
        before = serving.alone(at) if self._case.exercises else None
        for name in self._case.exercises:
            with exercised(serving.front, name, self._checkpoint) as is_possible:
                if is_possible and before:
                    gaps[name] = widest({at: distances(before, serving.again(at), tied[at])}, allowed)
        return gaps

    def _image(self, serving: Serving, gaps: dict[str, Gap], tolerance: float) -> list[Answer]:
        """A made-up processor may not feed transformers as it does vLLM, so it gives no reference."""
        if not (prompt := prompt_with_an_image(serving.front)):
            return []
        answer, precision = serving.with_an_image(prompt), Precision.of(self._config)
        has_own_parts = self._case.model in PROFILES or not missing_parts(self._case)
        if self._reference and precision and has_own_parts and not isinstance(self._case, ModelCase):
            with contextlib.suppress(NoReference):
                head = image_head(self._config.model_config.model, prompt, answer["text"])
                expected = self._reference.expect(answer["text"], precision, head)
                allowed = max(tolerance, self._tolerance([expected]))
                gaps["image"] = widest({0: _errors(answer, expected)}, allowed)
        return [answer]

    def _outputs(
        self, serving: Serving, answers: list[Answer], seen: layers.Outputs, with_image: list[Answer]
    ) -> list[Sketch]:
        """Of each layer only the first batch counts: later ones follow from the tokens that it gave."""
        dtype, what = (
            self._config.model_config.dtype,
            "log-probabilities" if serving.task == "generate" else "pooled vectors",
        )
        return [
            *(sketch(name, rows[0], dtype, is_layer=True) for name, rows in seen.items()),
            sketch(f"the {what}", _numbers(answers), dtype),
            sketch("the tokens", torch.tensor([token for answer in answers for token in answer["text"]])),
            *(sketch(f"the {what} for an image", _numbers([item]), dtype) for item in with_image),
        ]

    def _expect(self, serving: Serving, answers: list[Answer]) -> list[Expected]:
        try:
            if self._reference is None:
                return []
            if (precision := Precision.of(self._config)) is None:
                raise NoReference("we cannot round as its quantization does")
            head = _head(serving.task, self._config.model_config.pooler_config)
            return [
                self._reference.expect(answer["text"], precision, head, serving.adapter_folder(number))
                for number, answer in enumerate(answers)
            ]
        except NoReference as reason:
            self._no_reference = str(reason)
            return []

    def _tolerance(self, expected: list[Expected]) -> float:
        """A few rows may all be lucky, so it is never less than the rounding of the result itself."""
        errors: list[float] = [error for item in expected for error in item.error[~item.tied].tolist()]
        step: float = max(torch.finfo(self._config.model_config.dtype).eps, _FINEST_STEP)
        return FACTOR * max([*errors, step * max(float(item.rows.amax(1).abs().max()) for item in expected)])


def _cut_short(serving: Serving, answers: list[Answer]) -> Iterator[BreachOfFeature]:
    """Nothing but its length ends a plain answer."""
    for number, answer in enumerate(answers):
        length, wanted = len(answer["text"]) - len(serving.prompt(number)), serving.new_tokens(number)
        if length != wanted and not serving.requests[number].aborted:
            message = f"the answer has {length} tokens, where max_tokens={wanted}"
            yield BreachOfFeature(request=number, feature="max_tokens", message=message)


def _logits(model: Any, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, use_cache=False).logits[0].float()


def _numbers(answers: list[Answer]) -> Tensor:
    rows = (row for answer in answers for row in answer["rows"].values())
    return torch.tensor([torch.nan if value is None else value for row in rows for value in row.values()])


def _head(task: str, pooler: Any) -> Callable[[Any, Tensor], Tensor]:
    """For pooling, the row at each position is the answer to the text up to there."""
    if task == "generate":
        return lambda model, tokens: _logits(model, tokens).log_softmax(1)

    def pooled(model: Any, tokens: Tensor) -> Tensor:
        states = model.base_model(input_ids=tokens).last_hidden_state[0]
        means = states.float().cumsum(0) / torch.arange(1, len(states) + 1)[:, None]
        rows = {"LAST": states, "CLS": states[:1].expand_as(states), "MEAN": means}[pooler.seq_pooling_type]
        if task == "embed":
            return torch.nn.functional.normalize(rows.float())
        scores = model.score(rows.to(states.dtype)).float()
        return scores.softmax(1) if scores.shape[1] > 1 else scores.sigmoid()

    return pooled


def _errors(answer: Answer, expected: Expected) -> dict[int, float]:
    def error(at: int, row: Row) -> float:
        if None in row.values() or not all(0 <= int(key) < expected.rows.shape[1] for key in row):
            return NOT_FINITE
        wanted = expected.rows[at]
        listed = dict(zip(row, wanted[list(map(int, row))].tolist(), strict=True))
        # The reference's favourite must be listed too, unless the row is only the start of a vector.
        best = {str(int(wanted.argmax())): float(wanted.max())} if wanted.max() <= 0 else {}
        return min(NOT_FINITE, distance(row, {**listed, **best}))

    return {int(at): error(int(at), row) for at, row in answer["rows"].items() if not expected.tied[int(at)]}


def _regrets(answer: Answer) -> dict[int, float]:
    """How far below the best each greedy token was, by vLLM's own account."""
    regrets = {}
    for at, row in answer["rows"].items():
        known = {key: value for key, value in row.items() if value is not None}
        chosen = known.get(str(answer["text"][int(at) + 1]))
        regrets[int(at)] = NOT_FINITE if chosen is None else max(known.values()) - chosen
    return regrets


def _half_of_unrelated(answers: list[Answer]) -> float:
    """With no reference to measure, only this is sure: rounding does not make a text look like another."""
    rows = [row for answer in answers for row in answer["rows"].values()]
    apart = [size for pair in itertools.pairwise(rows) if (size := distance(*pair)) < NOT_FINITE]
    return statistics.median(apart) / 2 if apart else NOT_FINITE / 2
