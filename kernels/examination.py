"""Runs a kernel on a case, and says what is wrong with the result."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from vllm_harness.kernels import interpreter
from vllm_harness.kernels.batch import Batch
from vllm_harness.kernels.memory import bits, poison
from vllm_harness.kernels.problem import OUTPUT_SCALE, Sequence, make_sequences
from vllm_harness.kernels.sketches import sketch
from vllm_harness.kernels.tolerance import Expected, Worst, expect, worst_element
from vllm_harness.records.facts.kernel import KernelFacts, Subject
from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.strategies.kernel.relations import EXACT, Sources

# Calls the kernel, which fills `batch.output`. It may return the log-sum-exps, as [tokens, heads].
Adapter = Callable[[Batch], Tensor | None]

_RELATIONS = {
    "repeat": "a repeat",
    "program_order": "running the programs in reverse order",
    "page_order": "another order of pages",
    "split_count": "another number of splits",
    "alone": "a request on its own",
    "chunks": "the same queries in two chunks",
}


def examine(adapter: Adapter, case: KernelCase, device: str = "cpu") -> KernelFacts:
    """Raises what the kernel raises; on the interpreter that includes OutOfBounds."""
    sequences = make_sequences(case, device)
    facts, output = _examine_form(adapter, case, sequences, device)
    for form, sources in () if facts["faults"] else case.other_forms():
        backward = case.relation == "program_order" and device == "cpu"
        with interpreter.reversed_programs() if backward else contextlib.nullcontext():
            other, other_output = _examine_form(
                adapter, form, _sequences_of(form, sources, case, sequences), device
            )
        if other["faults"] and not backward:
            return other
        if output is not None and other_output is not None:
            rows = _rows_of(form, sources, case)
            allowance = output.allowance[rows] * (case.relation not in EXACT)
            worst = worst_element(other_output.values, Expected(output.values[rows], allowance))
            if worst.share > 1:
                difference = f"{worst.actual:.9g} in place of {worst.expected:.9g}, at {_place(form, worst)}"
                return summary(worst, {"relation": f"{_RELATIONS[case.relation]} gives {difference}"})
        if other["faults"]:
            return other
    return facts


def _examine_form(
    adapter: Adapter, case: KernelCase, sequences: list[Sequence], device: str
) -> tuple[KernelFacts, Expected | None]:
    """Also the kernel's own output, with the allowance, as what other forms should give."""
    batch = Batch(case, sequences, device)
    lse = adapter(batch)
    if case.spec and case.spec.writes_cache:
        changed = _changed_inputs(batch)
        if changed == ["cache"]:
            return summary(None, {"reference": "the cache differs from one written by PyTorch"}), None
        return summary(None, writes(changed)), None

    output = batch.output[: batch.tokens].double() * (OUTPUT_SCALE if case.fp8_output else 1)
    poison(batch.output)  # which leaves its buffer as it was, unless the kernel wrote into the gaps
    expected, expected_lse = expect(case, sequences)
    subject, worst = "the output", worst_element(output, expected)
    if lse is not None and worst.share <= 1:
        worst_lse = worst_element(lse[: batch.tokens].double(), expected_lse)
        if worst_lse.share > worst.share:
            subject, worst = "the log-sum-exp", worst_lse
    if worst.share > 1:
        numbers = f"{worst.actual:.6g} where the reference has {worst.expected:.6g} ± {worst.allowance:.2g}"
        facts = summary(worst, {"reference": f"{subject} is {numbers}, at {_place(case, worst)}"})
    else:
        facts = summary(worst, writes(_changed_inputs(batch)))
    facts["outputs"] = [sketch("the output", output, batch.output.dtype)]
    return facts, Expected(output, expected.allowance)


def summary(worst: Worst | None, faults: dict[Subject, str]) -> KernelFacts:
    error, allowance = (worst.error, worst.allowance) if worst else (0.0, 0.0)
    return KernelFacts(error=error if math.isfinite(error) else None, allowance=allowance, faults=faults)


def _changed_inputs(batch: Batch) -> list[str]:
    return sorted({name for name, tensor, before in batch.watched if not torch.equal(bits(tensor), before)})


def writes(changed: list[str]) -> dict[Subject, str]:
    return {"inputs": f"the kernel wrote to {' and '.join(changed)}"} if changed else {}


def _first_rows(case: KernelCase) -> list[int]:
    return [0, *itertools.accumulate(request.query for request in case.requests)]


def _place(case: KernelCase, worst: Worst) -> str:
    row, starts = worst.index[0], _first_rows(case)
    request = max(index for index, start in enumerate(starts) if start <= row)
    return f"request {request}, query {row - starts[request]}, head {worst.index[1]}"


def _sequences_of(
    form: KernelCase, sources: Sources, case: KernelCase, sequences: list[Sequence]
) -> list[Sequence]:
    parts = []
    for request, source in zip(form.requests, sources, strict=True):
        whole, skipped = sequences[source], request.context - case.requests[source].context
        queries = whole.queries[skipped : skipped + request.query]
        parts.append(Sequence(queries, whole.keys[: request.length], whole.values[: request.length]))
    return parts


def _rows_of(form: KernelCase, sources: Sources, case: KernelCase) -> list[int]:
    starts = _first_rows(case)
    return [
        starts[source] + request.context - case.requests[source].context + query
        for request, source in zip(form.requests, sources, strict=True)
        for query in range(request.query)
    ]
