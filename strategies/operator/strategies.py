"""The Hypothesis strategy for operator cases."""

from __future__ import annotations

from hypothesis import strategies as st

from vllm_harness.strategies.kernel.builder import Choose
from vllm_harness.strategies.operator.case import OperatorCase
from vllm_harness.strategies.operator.corpus import build_batch, build_layer


def operator_cases(kernel: str) -> st.SearchStrategy[OperatorCase]:
    """It shrinks toward one token, at the default sizes and with no switch."""
    spec = OperatorCase(kernel).spec

    @st.composite
    def cases(draw: st.DrawFn) -> OperatorCase:
        choose: Choose = lambda options: draw(st.sampled_from(options))  # noqa: E731
        return build_batch(build_layer(spec, choose), choose)

    return cases()
