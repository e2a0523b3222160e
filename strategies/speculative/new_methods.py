"""The set-ups to try for a method that the harness has never seen, from what it reads and its author says."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from vllm_harness.strategies.command_line import Options, nested
from vllm_harness.strategies.engine.profiles import Config
from vllm_harness.strategies.gpus import DEFAULT_GPU, find_gpu
from vllm_harness.strategies.models.overrides.override import merged
from vllm_harness.strategies.speculative.method_setups import MethodSetup

# It has fp8, but none of Hopper's CuTe DSL kernels, so a model takes its Triton and torch paths there.
_PLAINER_GPU = "L40S"
_SMALL_SIZE = 32  # above the longest draft that a search asks for, and a size that kernels take


@dataclass(frozen=True)
class Supplied:
    """The `fuzz_setup` of a method's config class."""

    target: Config = field(default_factory=dict)  # keys for the target's config.json
    draft: Config | None = None  # the draft's config.json, at any size
    options: Options = field(default_factory=dict)
    gpu: str | None = None

    def __post_init__(self) -> None:
        if self.gpu:
            find_gpu(self.gpu)


def setups_to_try(
    plain: MethodSetup, host: Config | None, keys: Sequence[str], supplied: Supplied
) -> Iterator[MethodSetup]:
    """Yield the set-up that shows most first. `host` is a small config of the method's own architecture."""
    target = host or plain.tiny_target
    guessed = {key: _guess(key, target) for key in keys if key.partition(".")[0] not in target}
    target = merged(merged(target, nested(guessed)), supplied.target)
    setup = dataclasses.replace(
        plain, target=None if target == plain.tiny_target else target, draft=plain.draft or supplied.draft
    )
    for gpu in [supplied.gpu] if supplied.gpu else [DEFAULT_GPU, _PLAINER_GPU]:
        for dtype in ({}, {"dtype": "bfloat16"}):
            yield dataclasses.replace(setup, gpu=gpu, options=dtype | supplied.options)


def _guess(key: str, target: Config) -> object:
    name = key.rpartition(".")[2]
    if name.endswith("token_id"):
        return target["vocab_size"] - 1
    if name.endswith(("_ids", "_indices")):
        return [0, 1]
    if re.match("(use|is|has|enable)_", name):
        return True
    return 1 if re.search("layer|index", name) else _SMALL_SIZE
