"""The fixed cases that `check` runs. `python -m vllm_harness.strategies.kernel.corpus` writes them anew.

They are chosen by what they turn on and by their sizes, never by what they find.
"""

from __future__ import annotations

import heapq
import itertools
import json
import random
from collections.abc import Hashable
from importlib import resources
from pathlib import Path

from vllm_harness.strategies.kernel.builder import PRODUCTION, SMALL, build_case
from vllm_harness.strategies.kernel.case import KernelCase, Request
from vllm_harness.strategies.kernel.fields import Changes
from vllm_harness.strategies.kernel.specs import KERNELS, KernelSpec

_CANDIDATES, _PRODUCTION_CANDIDATES = 1000, 100
_TILE = 32  # a common one
_TABLE = 128  # the tokens that the narrowest block table holds


def _path(production: bool) -> Path:
    name = "corpus_production.json" if production else "corpus.json"
    return Path(str(resources.files("vllm_harness.strategies.kernel") / name))


def read_corpus(*, production: bool) -> list[KernelCase]:
    return [KernelCase.from_json(case) for case in json.loads(_path(production).read_text())["cases"]]


def _shapes(case: KernelCase) -> set[str]:
    """Sizes at which indexing goes wrong."""
    requests = [request for request in case.requests if request.query]
    shapes = {
        "several requests": len(requests) > 1,
        "several KV heads": case.kv_heads > 1,
        "decodes only": all(request.query == 1 for request in requests),
        "verification only": 1 < max(request.query for request in requests) <= 8,
    }
    names = {name for name, present in shapes.items() if present}
    for request in requests:
        shapes = {
            "several tiles": request.length > 2 * _TILE,
            "several pages": request.length > case.block_size,
            "a long prefill": request.query * case.group > _TILE and request.query > 8,
            "a very long prefill": request.query > 4 * _TILE,
            "a prefill after context": request.query > 1 and request.context > 0,
            "past the window": 0 < case.window < request.length,
            "far past the window": 0 < case.window < request.length - _TILE,
            "on a tile's edge": request.length % _TILE == 0,
            "just over a tile's edge": request.length % _TILE == 1 and request.length > 1,
        }
        names |= {name for name, present in shapes.items() if present}
    return names


def _goals(case: KernelCase, production: bool) -> set[Hashable]:
    """Each feature and shape; for small cases, each pair of them, and again where the allowance is tight."""
    traits = sorted(case.own_features | _shapes(case) | {case.relation, f"head size {case.head_size}"})
    if production:
        return set(traits)
    pairs = set(itertools.combinations(traits, 2))
    blunt = case.fp8_query or case.fp8_output or case.scores != "ordinary" or case.dtype == "bfloat16"
    # A backend's arithmetic is its kernel's, which has cases of its own.
    if blunt or (case.spec and "/backends/" in case.spec.where):
        return {*traits, *pairs}
    return {*traits, *pairs, *(("sharp", *pair) for pair in pairs)}


def covering_cases(spec: KernelSpec, *, production: bool = False) -> list[KernelCase]:
    """A greedy cover of the goals that seeded candidates reach."""
    choose = random.Random(spec.where.rpartition(":")[2]).choice
    sizes, count = (PRODUCTION, _PRODUCTION_CANDIDATES) if production else (SMALL, _CANDIDATES)
    candidates = [build_case(spec, choose, sizes) for _ in range(count)]
    goals = [_goals(case, production) for case in candidates]
    # What a candidate would add only ever falls, so just the one at the top needs counting again.
    queue = sorted((-len(own), index) for index, own in enumerate(goals))
    covered: set[Hashable] = set()
    chosen = []
    while queue:
        promised, index = heapq.heappop(queue)
        goals[index] = goals[index] - covered
        if len(goals[index]) == -promised:
            chosen.append(candidates[index])
            covered |= goals[index]
        elif goals[index]:
            heapq.heappush(queue, (-len(goals[index]), index))
    return chosen


def _towards(spec: KernelSpec, case: KernelCase, *wishes: Changes) -> KernelCase:
    """With each of them that the kernel takes."""
    for changes in wishes:
        nearer = case.but(**changes)
        case = nearer if nearer and not spec.objection(nearer) and spec.is_reachable(nearer) else case
    return case


def main_cases(spec: KernelSpec) -> list[KernelCase]:
    """To be compiled: a decode and a prefill, as near to a common model's as the kernel takes."""
    sizes = min(
        spec.head_sizes, key=lambda pair: min(abs(pair[0] - common) for common in (128, 576)) - pair[1] / 1000
    )
    shape: Changes = {"head_size": sizes[0], "value_size": sizes[1]}
    plain = KernelCase(spec.name, compiled=True, **spec.simplest_fields())
    case = _towards(spec, plain, {"dtype": "bfloat16"}, shape, {"group": 4}, {"kv_heads": 2})
    prefills = ((Request(3, 40),) * 2, (Request(70),), (Request(70, 9), Request(1, 40)))
    found = (
        _towards(spec, case, {"requests": (Request(1, 40), Request(1, 3))}, {"splits": 4}),
        _towards(spec, case, *({"requests": requests} for requests in prefills)),
    )
    return [item for item in found if not spec.objection(item)]


def edge_cases(spec: KernelSpec) -> list[KernelCase]:
    """What chance seldom lines up: a window that starts just after a freed page, and a full block table."""
    plain = KernelCase(spec.name, **spec.simplest_fields())
    page, window, found = plain.block_size, 8, []
    stale = _towards(spec, plain, {"nan_filler": True})
    for query in (1, 3):
        found.append(_towards(spec, stale, {"requests": (Request(query, _TABLE - query),)}))
        for causal in (None, True, False):
            requests = (Request(query, page + window - 1, causal=causal),)
            found.append(_towards(spec, stale, {"requests": requests, "window": window, "freed_pages": True}))
    return [item for item in {item.key(): item for item in found}.values() if not spec.objection(item)]


def write_corpus(*, production: bool) -> None:
    specs = [spec for spec in KERNELS.values() if production or not spec.gpu_only]
    cases = [case for spec in specs for case in covering_cases(spec, production=production)]
    lines = ",\n".join(json.dumps(case.to_json(), separators=(",", ":")) for case in cases)
    _path(production).write_text(f'{{"format": 1, "cases": [\n{lines}\n]}}\n')


def main() -> None:
    write_corpus(production=False)
    write_corpus(production=True)


if __name__ == "__main__":
    main()
