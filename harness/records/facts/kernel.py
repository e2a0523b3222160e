"""The facts of a kernel case."""

from typing import Literal, NotRequired, TypedDict

from vllm_harness.records.facts.outputs import Sketch

Subject = Literal["reference", "inputs", "relation"]
OUTSIDE_DECLARATION = "the case is outside what the kernel declares"


class KernelFacts(TypedDict):
    """Of an accepted case."""

    error: float | None  # of the element nearest to failing; None if that is not a number
    allowance: float
    faults: dict[Subject, str]  # only the first, since the later ones tend to follow from it
    outputs: NotRequired[list[Sketch]]


class Declaration(TypedDict):
    where: str
    head_sizes: list[tuple[int, int]]
    block_sizes: list[int]
    supports: list[str]
    requires: list[str]


class OwnKernelFacts(TypedDict):
    """Of a user's kernel, which the controller cannot import: whatever the verdict, if the worker lived."""

    declared: Declaration
