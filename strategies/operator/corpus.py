"""Operator cases from choices. Each layer is compiled for, so it gets several batches."""

from __future__ import annotations

import random

from vllm_harness.strategies.kernel.builder import Choose
from vllm_harness.strategies.operator.case import OperatorCase, Rows
from vllm_harness.strategies.operator.specs import OperatorSpec

_EDGES = (1, 2, 3, 8, 16, 32, 64, 128)  # of tiles, chunks and convolutions
_BATCHES = 6


def build_layer(spec: OperatorSpec, choose: Choose) -> OperatorCase:
    sizes = {name: choose(values) for name, values in spec.sizes.items()}
    switches = tuple(name for name in spec.switches if choose((False, False, True)))
    return OperatorCase(spec.name).but(sizes=sizes, switches=switches)


def build_batch(layer: OperatorCase, choose: Choose) -> OperatorCase:
    drafts, edges = layer.size("drafts"), (*_EDGES, layer.size("chunk") or 64)

    def length() -> int:
        return max(1, choose(edges) + choose((0, 1, -1)))

    requests = tuple(
        Rows(
            choose((1, *range(drafts + 1, 0, -1))) if layer.spec.work == "update" else length(),
            length() if choose((False, True)) else 0,
            choose((*range(1, layer.size("adapters") + 1), 0)),
            choose(range(1, drafts + 2)),
        )
        for _ in range(choose((1, 2, 3, 5)))
    )
    return layer.but(requests=requests, seed=choose(range(4)))


def seeded_cases(spec: OperatorSpec, seed: int) -> list[OperatorCase]:
    choose = random.Random(f"{spec.name} {seed}").choice
    layer = build_layer(spec, choose)
    return [build_batch(layer, choose) for _ in range(_BATCHES)]


def fixed_cases(spec: OperatorSpec) -> list[OperatorCase]:
    """The plainest layer, and one with every switch and each size's second value."""
    choose, plain = random.Random(spec.name).choice, OperatorCase(spec.name)
    rich = plain.but(sizes={name: values[1] for name, values in spec.sizes.items()}, switches=spec.switches)
    mixed = (Rows(129, 5, 2, 2), Rows(2, 0, 0, 4), Rows(1, 64), Rows(64, 0, 4, 3))
    return [
        case for layer in (plain, rich) for case in (layer.but(requests=mixed), build_batch(layer, choose))
    ]
