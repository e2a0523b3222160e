"""What each speculative method needs in order to start: a kind of target, a draft and a few options."""

from __future__ import annotations

from dataclasses import dataclass, field

from vllm_harness.strategies.command_line import Options
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import METHOD_DRAFTS, PROFILES, Config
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

    def _options(self, options: Options) -> Options:
        if self.like == "extract_hidden_states":  # it drafts nothing, so it has no choice in how
            options = {name: value for name, value in options.items() if name not in _WAYS_TO_DRAFT}
        return {METHOD: self.name, DRAFT_LENGTH: 2} | options | _NEEDED_OPTIONS.get(self.like, {})

    def run_case(self, scenario: RunCase) -> RunCase:
        """The scenario, served with this method."""
        model = _TARGETS.get(self.like, tiny_models.TARGET)
        draft = (
            tiny_models.resized_for(model, self.draft) if self.draft else tiny_models.DRAFTS.get(self.like)
        )
        options = self._options(scenario.options)
        return RunCase(
            scenario.requests, options, model, draft, self.plugins, scenario.seed, scenario.against_plain
        )

    def engine_case(self, options: Options | None = None) -> EngineCase:
        if self.like == "dfly":  # no profile is of its family
            given = self._options(options or {})
            return EngineCase("target", _TARGETS["dfly"], options=given, env=self.env, plugins=self.plugins)
        model = "dense-mtp" if self.like == "mtp" else "dense"
        return EngineCase(
            model=model,
            options=self._options(options or {}),
            env=self.env,
            plugins=self.plugins,
            draft=OWN_DRAFT if self.draft else METHOD_DRAFTS.get(self.like, ""),
            draft_config=tiny_models.resized_for(PROFILES[model], self.draft) if self.draft else {},
        )
