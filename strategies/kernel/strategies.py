"""The Hypothesis strategy for kernel cases."""

from __future__ import annotations

from hypothesis import strategies as st

from vllm_harness.strategies.kernel.builder import PRODUCTION, SMALL, build_case
from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.strategies.kernel.specs import KERNELS, KernelSpec, unknown_kernel

_SWITCH = st.sampled_from([False] + [True] * 31)


def kernel_cases(kernel: object, *, production: bool = False) -> st.SearchStrategy[KernelCase]:
    """Cases for a kernel: a built-in one's name, or what `attention_kernel` returned.

    Sizes suit the interpreter, unless `production` asks for those of a real server.
    It shrinks toward one decode of one token, with no feature.
    """
    if isinstance(kernel, str) and kernel not in KERNELS:
        raise ValueError(unknown_kernel(kernel))
    spec = KERNELS[kernel] if isinstance(kernel, str) else getattr(kernel, "spec", kernel)
    if not isinstance(spec, KernelSpec):
        raise TypeError(f"{kernel!r} is no kernel; decorate it with @attention_kernel(...)")

    @st.composite
    def cases(draw: st.DrawFn) -> KernelCase:
        case = build_case(
            spec, lambda options: draw(st.sampled_from(options)), PRODUCTION if production else SMALL
        )
        # Hypothesis cannot delete a request's many draws, so each has a switch that is nearly always on.
        kept = tuple(request for request in case.requests if draw(_SWITCH))
        fewer = case.but(requests=kept or case.requests[-1:])
        return fewer if fewer and spec.is_reachable(fewer) and not spec.objection(fewer) else case

    # Only a user's own `precondition` ever rejects a case.
    return cases().filter(lambda case: not spec.objection(case))
