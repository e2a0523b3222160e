"""What an interpreted kernel can raise. Tracebacks pass through the kernel's own file and line."""

from __future__ import annotations

from vllm_harness.gpu.log import KernelFault


class OutOfBounds(Exception):
    """An unmasked lane of a load, store or atomic fell outside the storage of its argument."""

    def __init__(self, access: str, argument: str, detail: str, file: str, function: str, line: int) -> None:
        super().__init__(f"{function} ({file}:{line}): {access} outside `{argument}`, {detail}")
        self.access = access
        self.argument = argument
        self.detail = detail
        self.file = file
        self.function = function
        self.line = line

    @property
    def fault(self) -> KernelFault:
        """The same, as the software GPU would log it."""
        return KernelFault(
            kind="stray",
            where=f"{self.file}:{self.function}",
            line=self.line,
            access=self.access,
            argument=f"`{self.argument}`",
            detail=self.detail,
        )


class NotInterpretable(NotImplementedError):
    """The kernel uses something that only a GPU can run. It says nothing about the kernel's correctness."""


class DivergentBranch(TypeError):
    """A branch was taken on a block of values, where Triton needs a scalar."""
