"""Hypothesis strategies for engine cases."""

from __future__ import annotations

from collections.abc import Sequence

from hypothesis import strategies as st

from vllm_harness.strategies.engine.case import EngineCase, Stage
from vllm_harness.strategies.engine.factors import (
    DRAFT_VARIATIONS,
    FACTORS,
    Change,
    changed,
    factors_of,
    variations_of,
)
from vllm_harness.strategies.engine.option_context import can_be_built, context_for
from vllm_harness.strategies.engine.option_space import Option, OptionSpace
from vllm_harness.strategies.engine.profiles import DRAFTS, TARGETS
from vllm_harness.strategies.gpus import DEFAULT_GPU, GPUS, find_gpu
from vllm_harness.strategies.plain import suggestion


def option_changes(options: Sequence[Option]) -> st.SearchStrategy[list[Change]]:
    """One option at one value, mostly valid, and mostly with what it needs around it."""
    any_option = st.sampled_from(options)

    @st.composite
    def draw_one(draw: st.DrawFn) -> list[Change]:
        option = draw(any_option)
        at_edge = bool(option.edges) and draw(st.integers(0, 7)) == 7
        if option.members and (not option.values or draw(st.booleans())):
            value = option.composed(lambda items: draw(st.sampled_from(items)))
        else:
            value = draw(st.sampled_from(option.edges if at_edge else option.values))
        context = context_for(option.name) if draw(st.integers(0, 3)) else []
        return [*context, Change.setting(option, value)]

    return draw_one()


def engine_cases(
    *,
    gpus: Sequence[str] = tuple(GPUS),
    models: Sequence[str | EngineCase] = tuple(TARGETS),
    upto: Stage = "build",
    max_factors: int = 3,
    max_options: int = 2,
    space: OptionSpace | None = None,
) -> st.SearchStrategy[EngineCase]:
    """A GPU, a model, up to `max_factors` other main factors, and up to `max_options` options of `space`.

    Few changes at a time keep most cases valid or one step from valid, so that they reach deep checks.
    It shrinks toward the first model on the default GPU, with no option.
    """
    if not gpus or not models or max_factors < 0 or max_options < 0:
        raise ValueError("engine_cases needs a GPU, a model, and bounds that are not negative")
    for name in (model for model in models if isinstance(model, str) and model not in TARGETS):
        raise ValueError(f"unknown model profile {name!r}; {suggestion(name, TARGETS)}")
    gpu_names = sorted((find_gpu(name).name for name in gpus), key=lambda name: name != DEFAULT_GPU)
    bases = [EngineCase(model=model) if isinstance(model, str) else model for model in models]
    space = space or OptionSpace()
    options = [
        option
        for option in space.options
        if (option.values or option.members) and (upto == "config" or can_be_built(option.name))
    ]
    # A target has dozens of backends and methods that suit no profile, so ours are drawn more often.
    levels = [
        st.sampled_from(list(FACTORS[name].values())[1:] if name in FACTORS else changes[1:])
        | st.sampled_from(changes[1:])
        for name, changes in factors_of(space).items()
        if name not in ("gpu", "model") and changes[1:]
    ]
    # Made once: Hypothesis hashes every element of a new `sampled_from`.
    any_base, any_levels = st.sampled_from(bases), st.lists(st.one_of(levels), max_size=max_factors)
    any_options = st.lists(option_changes(options), max_size=max_options) if options else st.just([])

    @st.composite
    def draw_case(draw: st.DrawFn) -> EngineCase:
        base, gpu = draw(any_base), draw(st.sampled_from(gpu_names))
        changes = [change for group in draw(any_options) for change in group]
        if len(bases) < len(TARGETS):  # the caller's choice of models outranks what an option asks for
            changes.append(Change(model_config=base.model_config, fields={"model": base.model}))
        changes += draw(any_levels)
        case = changed(base, *changes).replace(gpu=gpu, upto=upto)
        if (variations := variations_of(case.model)) and draw(st.integers(0, 3)) == 3:
            case = changed(case, Change(model_config=draw(st.sampled_from(variations))))
        if case.draft in DRAFTS and draw(st.integers(0, 2)) == 2:
            case = changed(case, Change(draft_config=draw(st.sampled_from(DRAFT_VARIATIONS))))
        return case

    return draw_case()
