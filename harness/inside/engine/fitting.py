"""A model that is too large for its GPU. That is an answer, and no defect of vLLM's."""

from __future__ import annotations

import dataclasses

import torch

from vllm_harness.gpu import installed
from vllm_harness.inside.errors import chain_of
from vllm_harness.records.outcome import ErrorSite, Outcome


def is_out_of_memory(error: BaseException) -> bool:
    return any(isinstance(link, torch.OutOfMemoryError) for link in chain_of(error))


def does_not_fit(outcome: Outcome) -> Outcome:
    """For an allocation that failed before the model first ran."""
    name = gpu.model.name if (gpu := installed()) else "GPU"
    message = f"the model does not fit: the {name} runs out of memory while it is loaded"
    site = dataclasses.replace(outcome.error or ErrorSite(""), statement="other", template="out of memory")
    return Outcome("refused", "build", message, site)
