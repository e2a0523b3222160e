"""Hypothesis strategies for the `run` stage: options, and traffic that meets their edges."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st

from vllm_harness.strategies.engine import runs
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.factors import Change, changed
from vllm_harness.strategies.engine.profiles import Config
from vllm_harness.strategies.engine.quantization import METHODS, quantization_config
from vllm_harness.strategies.engine.requests import Request
from vllm_harness.strategies.engine.sampling import Sampling
from vllm_harness.strategies.plain import suggestion

_EDGES = (runs.BLOCK, runs.WINDOW, runs.BUDGET, 3 * runs.BLOCK, 64)


# Values that change an answer by more than rounding does. The first of each is the simplest.
_SHIFTS: dict[str, Sequence[object]] = {
    "repetition_penalty": (2.0, 0.5, 1.3),
    "presence_penalty": (2.0, -1.0, 0.5),
    "frequency_penalty": (1.0, -0.5, 2.0),
    "logit_bias": (5.0, -20.0, 1.0),
    "logprobs": (1, 0, 2, 5),
    "prompt_logprobs": (1, 0, 3),
    "streamed": (True,),
}
_LIMITS: dict[str, Sequence[object]] = {
    "allowed_tokens": (4, 3, 16),
    "bad_word": (1, 2, 3),
    "min_tokens": (1, 2, 5),
    "stop_token": (1, 2, 3, 6),
    "stop_string": (1, 2, 4),
    "eos": ("forced", "ignored"),
    "include_stop_str_in_output": (True,),
    "decoys": (True,),
}
_DRAWING: dict[str, Sequence[object]] = {
    "top_k": (2, 1, 5, 50),
    "top_p": (0.5, 0.1, 0.9),
    "min_p": (0.3, 0.05, 1.0),
    "seed": (1, 2, 2**31),
    "n": (2, 3),
}


def _seldom(values: Sequence[object], one_in: int = 5) -> st.SearchStrategy[Any]:
    return st.sampled_from([*[None] * (one_in - 1) * len(values), *values])


def _compatible(drawn: dict[str, Any]) -> Sampling:
    """Every feature is drawn whether it applies or not, so that shrinking one leaves the others alone."""
    chosen = {name: value for name, value in drawn.items() if value is not None}
    if "beams" in chosen:
        return Sampling(beams=chosen["beams"])
    idle = {*(_LIMITS if "grammar" in chosen else ()), *(() if "temperature" in chosen else _DRAWING)}
    chosen |= {"eos": "forced"} if {"eos", "min_tokens"} <= chosen.keys() else {}
    return Sampling(**{name: value for name, value in chosen.items() if name not in idle})


def samplings() -> st.SearchStrategy[Sampling]:
    """A few features that go together, or a beam search."""
    drawn = {name: _seldom(values) for name, values in (_SHIFTS | _LIMITS | _DRAWING).items()}
    drawn |= {
        "temperature": _seldom((1.0, 0.3, 2.0), one_in=2),
        "grammar": _seldom(("choice", "regex", "json")),
        "beams": _seldom((2, 3), one_in=20),
    }
    return st.fixed_dictionaries(drawn).map(_compatible)


def requests(
    *, edges: Sequence[int] = _EDGES, sampling: st.SearchStrategy[Sampling] | None = None
) -> st.SearchStrategy[Request]:
    """Prompts that end just before, on and just after an edge, and that decoding takes across it."""
    if not edges:
        raise ValueError("requests needs an edge")
    near = st.builds(lambda edge, off: max(1, edge + off), st.sampled_from(edges), st.integers(-3, 2))
    return st.builds(
        Request,
        prompt=st.integers(1, 12) | near,
        new=st.sampled_from((*range(2, 9), 20)),
        shared=st.just(0) | near | st.just(max(edges)),
        arrives=st.integers(0, 4),
        aborted=st.sampled_from((0, 0, 0, 0, 1, 3)),
        adapter=st.integers(0, 5),
        alphabet=st.sampled_from((0, 0, 2, 3)),
        sampling=samplings() if sampling is None else sampling,
    )


def request_lists(
    *, edges: Sequence[int] = _EDGES, max_requests: int = 5
) -> st.SearchStrategy[tuple[Request, ...]]:
    """Requests for one engine, which meet in its batches."""
    if max_requests < 1:
        raise ValueError("request_lists needs room for a request")
    return st.lists(requests(edges=edges), min_size=1, max_size=max_requests).map(tuple)


@st.composite
def quantization_configs(draw: st.DrawFn, methods: Sequence[str] = tuple(METHODS)) -> Config:
    """A checkpoint's `quantization_config`: its scheme, group size, ignore list and optional keys."""
    return quantization_config(draw(st.sampled_from(methods)), lambda choices: draw(st.sampled_from(choices)))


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
            lambda dtype, levels, served: changed(
                runs.run_case(base or EngineCase(), model, dtype, *levels), runs.serving(*served)
            ),
            st.sampled_from([Change()] if model == "interleaved" else [Change(), runs.HALF]),
            st.lists(
                st.one_of(*map(st.sampled_from, runs.run_factors(model).values())), max_size=max_factors
            ),
            traffic,
        )

    def quantized(case: EngineCase, config: Config) -> EngineCase:
        return changed(case, runs.quantized(config))

    checkpoints = (
        [st.builds(quantized, with_model("dense"), quantization_configs())] * 2 * ("dense" in models)
    )
    return st.one_of(*map(with_model, models), *checkpoints)
