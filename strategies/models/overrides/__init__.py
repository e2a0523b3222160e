"""What a config class cannot tell: the keys that only checkpoints set, and classes that they bring along."""

from __future__ import annotations

import dataclasses

from vllm_harness.strategies.models.overrides import drafts, multimodal, pooling, text
from vllm_harness.strategies.models.overrides.override import Override, merged

# Several names may share an entry.
OVERRIDES = {
    name: item
    for table in (text.TEXT, multimodal.MULTIMODAL, pooling.POOLING, text.BACKENDS, drafts.DRAFTS)
    for names, item in table.items()
    for name in names.split()
}


def override_of(*names: str) -> Override:
    """Of the first that has one, with what it takes from its language model's."""
    own = next(filter(None, map(OVERRIDES.get, names)), Override())
    if not own.language:
        return own
    language = OVERRIDES[own.language]
    return dataclasses.replace(
        own,
        config=merged({"text_config": language.config}, own.config),
        exactly=merged({"text_config": language.exactly}, own.exactly),
    )
