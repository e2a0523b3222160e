"""The Hypothesis strategy for kernel cases."""

from __future__ import annotations

from hypothesis import strategies as st

from vllm_harness.strategies.kernel.builder import PRODUCTION, SMALL, build_case
from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.strategies.kernel.specs import KERNELS, KernelSpec, unknown_kernel


def kernel_cases(kernel: object, *, production: bool = False) -> st.SearchStrategy[KernelCase]:
    """Cases for a kernel: a built-in one's name, or what `attention_kernel` returned.

    Sizes suit the interpreter, unless `production` asks for those of a real server.
    """
    if isinstance(kernel, str) and kernel not in KERNELS:
        raise ValueError(unknown_kernel(kernel))
    spec = KERNELS[kernel] if isinstance(kernel, str) else getattr(kernel, "spec", kernel)
    if not isinstance(spec, KernelSpec):
        raise TypeError(f"{kernel!r} is no kernel; decorate it with @attention_kernel(...)")

    @st.composite
    def cases(draw: st.DrawFn) -> KernelCase:
        return build_case(
            spec, lambda options: draw(st.sampled_from(options)), PRODUCTION if production else SMALL
        )

    return cases().filter(lambda case: not spec.objection(case))
