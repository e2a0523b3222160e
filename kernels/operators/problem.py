"""The tensors of an operator case. Numbers are made on the host, where the references compute."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_harness.kernels.memory import GAP, bits, poison
from vllm_harness.strategies.operator.case import OperatorCase, Rows

FAR = 1 << 31  # elements, which a 32-bit offset cannot reach
Results = dict[str, Tensor]


class Comparison(NamedTuple):
    actual: Results
    reference: Callable[[torch.dtype], Results]  # computed wholly in that dtype


class Problem:
    def __init__(self, case: OperatorCase) -> None:
        self.case, self.size = case, case.size
        self.dtype = torch.float16 if self.has("float16") else torch.bfloat16
        self.starts = [0, *itertools.accumulate(rows.tokens for rows in case.requests)]
        self.tokens = self.starts[-1]
        self.padding = 2 if self.has("padding") else 0  # requests that only fill a CUDA graph's batch
        self.generator = torch.Generator().manual_seed(case.seed)
        self.watched: list[tuple[str, Tensor, Tensor]] = []

    def has(self, switch: str) -> bool:
        return switch in self.case.switches

    def requests(self) -> Iterator[tuple[int, Rows, range]]:
        for number, rows in enumerate(self.case.requests):
            yield number, rows, range(*self.starts[number : number + 2])

    def random(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return (scale * torch.randn(shape, generator=self.generator)).to(dtype or self.dtype)

    def watch(self, name: str, tensor: Tensor) -> Tensor:
        """It must hold the same bits after the call."""
        self.watched.append((name, tensor, bits(tensor).cpu()))
        return tensor

    def given(self, name: str, numbers: Tensor) -> Tensor:
        return self.watch(name, numbers.cuda())

    def integers(self, name: str, values: object) -> Tensor:
        return self.given(name, torch.tensor(values, dtype=torch.int32))

    def blank(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return poison(torch.empty(shape, dtype=dtype or self.dtype, device="cuda"))

    def rows(self, name: str, numbers: Tensor, *, changes: bool = False) -> Tensor:
        """An input for each token. Its padding, and the gap after each row, are NaN."""
        width = numbers[0].numel()
        buffer = self.blank(
            self.tokens + self.padding, width + GAP * self.has("token_strides"), dtype=numbers.dtype
        )
        buffer[: self.tokens, :width] = numbers.flatten(1).cuda()
        if not changes:
            self.watch(name, buffer)
        return buffer[:, :width].unflatten(1, numbers.shape[1:])

    def query_start(self) -> Tensor:
        return self.integers("query_start", self.starts + [self.tokens] * self.padding)


class States:
    """A pool of states, in which slot 0 is the null block. Each request has `each` slots, in no order."""

    def __init__(self, problem: Problem, *shape: int, each: int = 1) -> None:
        self._problem, count = problem, len(problem.case.requests) * each
        dtype = torch.float32 if problem.has("float32_states") else problem.dtype
        self.before = problem.random(count + 2, *shape, dtype=dtype)  # two belong to others
        self.slots: list[list[int]] = (
            torch.randperm(count + 2, generator=problem.generator)[:count].view(-1, each).tolist()
        )
        for number, rows, _ in problem.requests():
            if problem.case.spec.work == "prefill" and not rows.context:
                self.before[self.slots[number]] = math.nan  # what an earlier request left
        size = math.prod(shape)
        stride = size + GAP * problem.has("padded_states")
        self._first = 1 + (FAR // stride if problem.has("far") else 0)
        buffer = torch.empty(self._first + count + 2, stride, dtype=dtype, device="cuda")
        poison(buffer[:1])
        problem.watch("the gaps between states", poison(buffer[self._first :])[:, size:])
        self.pool = buffer[:, :size].unflatten(1, shape)
        self.in_use = self.pool[self._first :]
        self.in_use.copy_(self.before.cuda())

    def table(self) -> Tensor:
        """[requests, each]"""
        slots = [[self._first + slot for slot in own] for own in self.slots]
        return self._problem.integers(
            "the state indices", slots + [[0] * len(slots[0])] * self._problem.padding
        )

    def accepted(self) -> Tensor | None:
        counts = [rows.accepted for rows in self._problem.case.requests] + [1] * self._problem.padding
        return self._problem.integers("num_accepted_tokens", counts) if self._problem.size("drafts") else None

    def initial(self) -> Tensor:
        """As a prefill's caller gathers them."""
        return self.before[[own[0] for own in self.slots]].nan_to_num(0)

    def scanned(self, step: Callable[[Tensor, int], tuple[Tensor, Tensor]], dtype: torch.dtype) -> Results:
        """`step` takes a state and a token to the next state and an output. An update keeps each state."""
        after, outputs = self.before.to(dtype, copy=True), []
        for number, rows, tokens in self._problem.requests():
            own = self.slots[number]
            state = self.before[own[rows.accepted - 1]].nan_to_num(0).to(dtype)
            for at, token in enumerate(tokens):
                state, output = step(state, token)
                after[own[min(at, len(own) - 1)]] = state
                outputs.append(output)
        return {"output": torch.stack(outputs), "state": after}


def decay_of(logarithm: Tensor) -> Tensor:
    """For each head's state. Half precision has too few numbers near 1, which would blunt the allowance."""
    return logarithm.to(torch.promote_types(logarithm.dtype, torch.float32)).exp()[..., None, None]
