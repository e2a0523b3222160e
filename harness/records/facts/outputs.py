"""What a case computed, in a form small enough to send, for an exact comparison between two targets."""

from __future__ import annotations

from typing import TypedDict

OUTPUTS = "outputs"  # the fact: a list of sketches, in the order in which they were computed


class Sketch(TypedDict):
    name: str
    digest: str  # of every bit
    sample: list[float]  # evenly spread; what is not finite is zero here
    step: float  # between neighbouring values of its dtype, as a share of them; 0 for integers
    is_layer: bool  # it only tells where a difference starts, since it may hold padding
