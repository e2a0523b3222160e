"""Prompts with an image, a video or audio. The model's own builder of dummy inputs knows their form."""

from __future__ import annotations

from typing import Any

from vllm_harness.inside.engine.front_end import FrontEnd
from vllm_harness.inside.engine.refusals import excuse_or_raise
from vllm_harness.inside.errors import one_line
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.models.parts import missing_parts

CLIPS = ("video", "audio")


def prompt_with(front: FrontEnd, modality: str) -> dict[str, Any] | None:
    """Return a prompt with one small item of that kind, or None if the engine takes none."""
    processor = getattr(front.llm.renderer, "mm_processor", None)
    if processor is None or not processor.info.allowed_mm_limits.get(modality):
        return None
    builder, counts = processor.dummy_inputs, {modality: 1}
    if modality == "image":
        item = _image()
    else:
        item = builder.get_dummy_mm_data(front.config.model_config.max_model_len, counts, _small())[modality]
    return {"prompt": builder.get_dummy_text(counts), "multi_modal_data": {modality: item}}


def send_clip(front: FrontEnd, case: EngineCase, modality: str, params: Any) -> None:
    """Serve a request with a video or audio, if the engine takes one. A made-up processor may fail on it."""
    try:
        if not (prompt := prompt_with(front, modality)):
            return
        front.add(modality, prompt, params)
    except Exception as error:
        reason = f"the model's made-up parts cannot take {modality}: {one_line(error):.200}"
        front.refused.append(reason if missing_parts(case) else excuse_or_raise(error, case, is_needed=False))
        return
    front.seen[f"requests with {modality}"] += len(list(front.finish()))


def _image() -> Any:
    from PIL import Image

    return Image.effect_mandelbrot((224, 224), (-2, -1.5, 1, 1.5), 20).convert("RGB")


def _small() -> dict[str, Any]:
    """Return options for four frames, and for a second of sound."""
    from vllm.config.multimodal import AudioDummyOptions, VideoDummyOptions

    return {
        "video": VideoDummyOptions(count=1, num_frames=4, width=112, height=112),
        "audio": AudioDummyOptions(count=1, length=16_000),
    }
