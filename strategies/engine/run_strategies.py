"""Hypothesis strategies for the `run` stage: options, and traffic that meets their edges."""

from __future__ import annotations

from collections.abc import Sequence

from hypothesis import strategies as st

from vllm_harness.strategies.engine import runs
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.factors import Change, changed
from vllm_harness.strategies.engine.requests import Request
from vllm_harness.strategies.plain import suggestion

_EDGES = (runs.BLOCK, runs.WINDOW, runs.BUDGET, 3 * runs.BLOCK, 64)


def request_lists(
    *, edges: Sequence[int] = _EDGES, max_requests: int = 5
) -> st.SearchStrategy[tuple[Request, ...]]:
    """Prompts that end just before, on and just after an edge, and that decoding takes across it."""
    if max_requests < 1 or not edges:
        raise ValueError("request_lists needs an edge, and room for a request")
    near = st.builds(lambda edge, off: max(1, edge + off), st.sampled_from(edges), st.integers(-3, 2))
    request = st.builds(
        Request,
        prompt=st.integers(1, 12) | near,
        new=st.sampled_from((*range(2, 9), 20)),
        shared=st.just(0) | near | st.just(max(edges)),
        arrives=st.integers(0, 4),
        aborted=st.sampled_from((0, 0, 0, 0, 1, 3)),
        adapter=st.integers(0, 2),
        alphabet=st.sampled_from((0, 0, 2, 3)),
    )
    return st.lists(request, min_size=1, max_size=max_requests).map(tuple)


def run_cases(
    *, base: EngineCase | None = None, models: Sequence[str] = tuple(runs.MODELS), max_factors: int = 3
) -> st.SearchStrategy[EngineCase]:
    """A model, up to `max_factors` options that should leave its answers alone, and requests."""
    if not models or max_factors < 0:
        raise ValueError("run_cases needs a model, and a bound that is not negative")
    for name in set(models) - set(runs.MODELS):
        raise ValueError(f"unknown model profile {name!r}; {suggestion(name, runs.MODELS)}")

    def with_model(model: str) -> st.SearchStrategy[EngineCase]:
        traffic = request_lists()
        if model == "hybrid":
            traffic |= request_lists(edges=runs.STATE_BLOCKS, max_requests=3)
        return st.builds(
            lambda dtype, levels, requests: changed(
                runs.run_case(base or EngineCase(), model, dtype, *levels), runs.serving(*requests)
            ),
            st.sampled_from([Change()] if model == "interleaved" else [Change(), runs.HALF]),
            st.lists(
                st.one_of(*map(st.sampled_from, runs.run_factors(model).values())), max_size=max_factors
            ),
            traffic,
        )

    return st.one_of(*map(with_model, models))
