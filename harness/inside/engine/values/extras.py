"""What the `run` stage does after the plain requests: an image, a video, audio, and the exercises."""

from __future__ import annotations

from pathlib import Path

from vllm_harness.gpu.errors import Unsupported
from vllm_harness.inside.engine.exercises import exercised
from vllm_harness.inside.engine.media import CLIPS, prompt_with, send_clip
from vllm_harness.inside.engine.values.heads import image_head
from vllm_harness.inside.engine.values.measuring import errors_of, tolerance_for
from vllm_harness.inside.engine.values.precision import Precision
from vllm_harness.inside.engine.values.reference import NoReference, Reference
from vllm_harness.inside.engine.values.serving import Serving
from vllm_harness.records.facts.values import Answer, Gap, distances, widest
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.strategies.models.case import ModelCase
from vllm_harness.strategies.models.parts import missing_parts


def serve_an_image(
    serving: Serving, reference: Reference | None, tolerance: float
) -> tuple[list[Answer], dict[str, Gap]]:
    """Return the answer, if the model takes images, and its distance from the reference.

    A made-up processor may not feed transformers as it does vLLM, so it gives no reference.
    """
    case, config = serving.case, serving.front.config
    if not (prompt := prompt_with(serving.front, "image")):
        return [], {}
    answer, precision = serving.with_an_image(prompt), Precision.of(config)
    is_made_up = isinstance(case, ModelCase) or (case.model not in PROFILES and missing_parts(case))
    if is_made_up or not (reference and precision):
        return [answer], {}
    try:
        expected = reference.expect(
            answer["text"], precision, image_head(config.model_config.model, prompt, answer["text"])
        )
    except NoReference as reason:
        raise Unsupported(f"there is no reference for an image: {reason}") from None
    allowed = max(tolerance, tolerance_for([expected], config.model_config.dtype))
    return [answer], {"image": widest({0: errors_of(answer, expected)}, allowed)}


def do_exercises(
    serving: Serving, checkpoint: Path | None, tied: list[list[int]], allowed: float
) -> dict[str, Gap]:
    """Return how far an answer moves after each. That request has an adapter if any does, and is long."""
    from vllm import SamplingParams

    gaps, numbers, names = dict[str, Gap](), range(len(serving.requests)), serving.case.exercises
    at = max(numbers, key=lambda at: (bool(serving.adapter(at)), serving.requests[at].prompt))
    before = serving.alone(at) if names else None
    for name in names:
        if name in CLIPS and serving.task == "generate":
            send_clip(serving.front, serving.case, name, SamplingParams(max_tokens=2, ignore_eos=True))
        with exercised(serving.front, name, checkpoint) as is_possible:
            if is_possible and before:
                gaps[name] = widest({at: distances(before, serving.again(at), tied[at])}, allowed)
    return gaps
