"""Engine cases that take a method through validation to its speculator."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Iterator, Sequence

from hypothesis import strategies as st

from vllm_harness.strategies.command_line import Options, nested
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES, Config
from vllm_harness.strategies.speculative.case import DRAFT_LENGTH
from vllm_harness.strategies.speculative.method_setups import MethodSetup

_TP = {"tensor-parallel-size": 2}
_DCP = {"decode-context-parallel-size": 2}
_PCP = {"prefill-context-parallel-size": 2}
_LAYOUTS: list[Options] = [
    _TP,
    _TP | {"speculative-config.draft_tensor_parallel_size": 1},
    _TP | _DCP,
    _PCP,
    {"pipeline-parallel-size": 2},
]
_LENGTHS: list[Options] = [{DRAFT_LENGTH: length} for length in (1, 3, 5, 8)]
_GRAPH_MODES: list[Options] = [
    {"compilation-config.cudagraph_mode": mode} for mode in ("NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY")
]
_BUDGETS: list[Options] = [
    {"max-num-batched-tokens": tokens, "max-num-seqs": seqs}
    for tokens, seqs in ((16, 16), (17, 2), (256, 64))
]
_PARALLEL_DRAFTING: Options = {"speculative-config.parallel_drafting": True}
_FACTORS = (_LAYOUTS, _LENGTHS, _GRAPH_MODES, _BUDGETS)


def _crossed(setup: MethodSetup, choices: Sequence[Options]) -> EngineCase:
    options = {name: value for choice in choices for name, value in choice.items()}
    case = setup.engine_case(options)
    if case.model not in PROFILES:  # the method needs this very model
        return case
    # vLLM has prefill context parallelism only for MLA, and decode only with more ranks than KV heads.
    if _PCP in choices:
        return case.replace(model="mla")
    return case.replace(model_config={"num_key_value_heads": 1}) if _TP | _DCP in choices else case


def crossed_cases(setup: MethodSetup) -> Iterator[EngineCase]:
    """Every value of every factor. Which values meet is up to the method's name, so methods differ in it."""
    yield _crossed(setup, [_PARALLEL_DRAFTING])
    shifts = [zlib.crc32(f"{setup.name}/{number}".encode()) for number in range(len(_FACTORS))]
    for row in range(max(map(len, _FACTORS))):
        yield _crossed(
            setup,
            [values[(row + shift) % len(values)] for values, shift in zip(_FACTORS, shifts, strict=True)],
        )


def dispatch_cases(setup: MethodSetup) -> st.SearchStrategy[EngineCase]:
    # Most methods refuse parallel drafting at once, which would hide all that it is crossed with.
    parallel = st.sampled_from([{}, {}, {}, _PARALLEL_DRAFTING])
    choices = st.tuples(parallel, *(st.sampled_from([{}, *values]) for values in _FACTORS))
    crossed = choices.map(lambda chosen: _crossed(setup, chosen))
    spelled = list(spelling_cases(setup))
    return crossed | st.sampled_from(spelled) if spelled else crossed


VARIED = "varied_setting"  # a key of a draft's config, unknown to vLLM, that names the setting under test

_MASK, _LAYERS = {"mask_token_id": 3}, {"target_layer_ids": [0, 1]}
_DFLASH = {f"dflash_config.{key}": value for key, value in (_MASK | _LAYERS).items()}
_DSPARK = _MASK | _LAYERS
# For each method: the spellings that vLLM's own drafters, or converters for checkpoints, read. An entry is
# all that the draft says on these matters, and its last setting is the one under test.
_SPELLINGS: dict[str, list[Config]] = {
    "eagle3": [
        {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
        {"eagle_config.eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
        {"eagle_config.use_aux_hidden_state": True},
        {"norm_before_residual": True},
        {"rope_theta": 500000},
        {"rope_parameters.rope_type": "default", "rope_parameters.rope_theta": 500000},
    ],
    "dflash": [
        _DFLASH,
        {"dflash_config.target_layer_ids": [0, 1], "dflash_config.mask_token_id": 3},
        {"dflash_config.target_layer_ids": [0, 1], "mask_token_id": 3},
        _DFLASH | {"dflash_config.causal": True},
        _DFLASH | {"dflash_config.use_swa": True, "dflash_config.swa_window_size": 128},
        _DFLASH | {"layer_types": ["sliding_attention"], "use_sliding_window": True, "sliding_window": 128},
        _DFLASH | {"dflash_config.sample_from_anchor": True},
        _DFLASH | {"sample_from_anchor": True},
    ],
    "dspark": [
        _DSPARK,
        _LAYERS | _MASK,
        _LAYERS | {"dspark_noise_token_id": 3},
        _MASK | {"dspark_target_layer_ids": [0, 1]},
        _DSPARK | {"sample_from_anchor": True},
        _DSPARK | {"dspark_draft_topk": 8},
    ],
}
_SPELLED_OUT = ("eagle_aux_hidden_state_layer_ids", "dflash_config", *_DSPARK)


def spelling_cases(setup: MethodSetup) -> Iterator[EngineCase]:
    for settings in _SPELLINGS.get(setup.name, ()):
        rest = {key: value for key, value in PROFILES[setup.name].items() if key not in _SPELLED_OUT}
        yield setup.engine_case().replace(
            draft="published", draft_config=rest | nested(settings) | {VARIED: list(settings)[-1]}
        )


def with_setting_changed(case: EngineCase) -> EngineCase:
    """The same case, with another value for the setting that its draft names."""
    config = table = copy.deepcopy(case.draft_config)
    *parents, key = config[VARIED].split(".")
    for parent in parents:
        table = table[parent]
    table[key] = _another(table[key])
    return case.replace(draft_config=config)


def _another(value: int | list[int]) -> int | list[int]:
    if isinstance(value, list):
        return [item + 1 for item in value]
    return not value if isinstance(value, bool) else value * 2
