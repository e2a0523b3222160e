"""What each speculative method needs in order to start: a kind of target, a draft and a few options."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from vllm_harness.strategies.command_line import Options
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import METHOD_DRAFTS, PROFILES, Config
from vllm_harness.strategies.gpus import DEFAULT_GPU
from vllm_harness.strategies.speculative import tiny_models
from vllm_harness.strategies.speculative.case import (
    DRAFT_LENGTH,
    DRAFT_SAMPLING,
    DRAFT_SCHEDULE,
    METHOD,
    RunCase,
)

_SHORT_NGRAMS = {"speculative-config.prompt_lookup_min": 1, "speculative-config.prompt_lookup_max": 3}
_NEEDED_OPTIONS: dict[str, Options] = {
    "ngram": _SHORT_NGRAMS,  # with the default of 5, random prompts would never match
    "ngram_gpu": _SHORT_NGRAMS,
    # With the cache's size left to a profile, vLLM 0.35.0 refuses graphs beside a fixed number of blocks.
    "dfly": {"dtype": "bfloat16", "block-size": 64, "kv-cache-memory-bytes": 1 << 26},
    "extract_hidden_states": {
        DRAFT_LENGTH: 1,
        "speculative-config.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids": [1, 2],
    },
}
_TARGETS = {"mtp": tiny_models.MTP_TARGET, "dfly": tiny_models.SPARSE_TARGET}  # with the draft inside
_WAYS_TO_DRAFT = (DRAFT_SAMPLING, DRAFT_SCHEDULE)
OWN_DRAFT = "own"
KNOWN_METHODS = frozenset({*METHOD_DRAFTS, *_NEEDED_OPTIONS})


@dataclass(frozen=True)
class MethodSetup:
    name: str
    like: str = ""  # the known method whose target, draft and options it takes; "" for none
    draft: Config | None = None  # the author's own, at any size
    plugins: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)  # for engine cases
    target: Config | None = None  # in place of that of the known method
    options: Options = field(default_factory=dict)  # that each of its cases needs
    gpu: str = DEFAULT_GPU

    @property
    def tiny_target(self) -> Config:
        return self.target or _TARGETS.get(self.like, tiny_models.TARGET)

    def _options(self, options: Options) -> Options:
        if self.like == "extract_hidden_states":  # it drafts nothing, so it has no choice in how
            options = {name: value for name, value in options.items() if name not in _WAYS_TO_DRAFT}
        needed = _NEEDED_OPTIONS.get(self.like, {}) | self.options
        return {METHOD: self.name, DRAFT_LENGTH: 2} | options | needed

    def _draft_for(self, target: Config) -> Config | None:
        draft = self.draft or tiny_models.DRAFTS.get(self.like)
        return tiny_models.resized_for(target, draft) if draft and (self.draft or self.target) else draft

    def run_case(self, scenario: RunCase) -> RunCase:
        """Return the scenario, served with this method."""
        return dataclasses.replace(
            scenario,
            options=self._options(scenario.options),
            model=self.tiny_target,
            draft=self._draft_for(self.tiny_target),
            plugins=self.plugins,
            gpu=self.gpu,
        )

    def engine_case(self, options: Options | None = None) -> EngineCase:
        case = EngineCase(
            options=self._options(options or {}), env=self.env, gpu=self.gpu, plugins=self.plugins
        )
        if self.target or self.like == "dfly":  # no profile is of its family
            draft = self._draft_for(self.tiny_target) or {}
            return case.replace(
                model="target",
                model_config=self.tiny_target,
                draft=OWN_DRAFT * bool(draft),
                draft_config=draft,
            )
        model = "dense-mtp" if self.like == "mtp" else "dense"
        return case.replace(
            model=model,
            draft=OWN_DRAFT if self.draft else METHOD_DRAFTS.get(self.like, ""),
            draft_config=tiny_models.resized_for(PROFILES[model], self.draft) if self.draft else {},
        )
