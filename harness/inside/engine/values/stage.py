"""Gives the engine its weights, serves the requests three ways, and measures how far the answers differ."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_harness.gpu import installed
from vllm_harness.inside.engine.front_end import FrontEnd
from vllm_harness.inside.engine.values import layers, weights
from vllm_harness.inside.engine.values.extras import do_exercises, serve_an_image
from vllm_harness.inside.engine.values.freed_blocks import poison_freed_blocks
from vllm_harness.inside.engine.values.heads import head_for
from vllm_harness.inside.engine.values.measuring import (
    errors_of,
    half_of_unrelated,
    regrets_of,
    tolerance_for,
)
from vllm_harness.inside.engine.values.precision import FACTOR, Precision
from vllm_harness.inside.engine.values.reference import Expected, NoReference, Reference
from vllm_harness.inside.engine.values.sampling.serving import FeatureServing
from vllm_harness.inside.engine.values.serving import Serving
from vllm_harness.inside.engine.values.unfilled import UNFILLED
from vllm_harness.kernels.sketches import sketch
from vllm_harness.records.facts.outputs import Sketch
from vllm_harness.records.facts.values import (
    BETWEEN_RUNS,
    Answer,
    Gap,
    Ran,
    distances,
    widest,
)
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.requests import have_features
from vllm_harness.strategies.models.case import ModelCase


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
            front.on_each_core(poison_freed_blocks)
        serving = Serving(front, self._case)
        answers, seen_together = serving.together(), self._taken()
        generates = serving.task == "generate"
        scored = serving.in_one_prefill([answer["text"] for answer in answers]) if generates else []
        seen_in_prefill = self._taken()
        expected = self._expect(serving, answers)
        tied = [item.tied.nonzero()[:, 0].tolist() for item in expected] or [[] for _ in answers]
        tolerance = (
            tolerance_for(expected, self._config.model_config.dtype)
            if expected
            else half_of_unrelated(scored or answers)
        )
        between, gaps = BETWEEN_RUNS * tolerance if expected else tolerance, {}

        def against_reference(given: list[Answer], seen: layers.Outputs) -> Gap:
            gap = widest(dict(enumerate(map(errors_of, given, expected))), tolerance)
            if gap["size"] > tolerance:
                item = expected[gap["request"]]
                judged = ~item.tied & (torch.arange(len(item.tied)) <= gap["position"])
                gap["layer"] = layers.first_to_part(seen, *item.outputs, judged, FACTOR)
            return gap

        if expected:
            both = against_reference(answers, seen_together), against_reference(scored, seen_in_prefill)
            gaps["reference"] = max(both, key=lambda gap: gap["size"])
            gaps["reference"]["rows"] = sum(gap["rows"] for gap in both)
        if scored:
            gaps["prefill"] = widest(dict(enumerate(map(distances, answers, scored, tied))), between)
        if generates:
            free = {
                at: regrets_of(item) for at, item in enumerate(answers) if not serving.requests[at].alphabet
            }
            gaps["greedy"] = widest(free, tolerance)
        if len(answers) > 1:
            suspect = max(gaps.values(), key=lambda gap: gap["size"] - gap["allowed"], default={"request": 0})
            at = suspect["request"]
            gaps["alone"] = widest({at: distances(answers[at], serving.alone(at), tied[at])}, between)
        with_image, image_gaps = (
            serve_an_image(serving, self._reference, tolerance) if generates else ([], {})
        )
        features = self._features(serving, answers, tolerance) if expected and generates else None
        breaches = [*serving.breaches, *(features.breaches() if features else ())]
        gaps |= image_gaps | do_exercises(serving, self._checkpoint, tied, between)
        if gpu:
            front.merge_logs_of_other_ranks(gpu.log)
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
        return FeatureServing(serving, plain, reference, precision, tolerance)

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
            head = head_for(serving.task, self._config.model_config.pooler_config)
            return [
                self._reference.expect(answer["text"], precision, head, serving.adapter_folder(number))
                for number, answer in enumerate(answers)
            ]
        except NoReference as reason:
            self._no_reference = str(reason)
            return []


def _numbers(answers: list[Answer]) -> Tensor:
    rows = (row for answer in answers for row in answer["rows"].values())
    return torch.tensor([torch.nan if value is None else value for row in rows for value in row.values()])
