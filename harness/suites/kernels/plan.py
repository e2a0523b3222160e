"""The kernels suite: attention, LoRA, experts and scans against references in float64."""

from __future__ import annotations

import collections
import dataclasses
import functools
import random
from collections.abc import Callable, Sequence

from vllm_harness.errors import HarnessError
from vllm_harness.records.facts import facts_of
from vllm_harness.records.facts.kernel import OUTSIDE_DECLARATION, KernelFacts, OwnKernelFacts
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Oracle, Trial
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.draw import draw_examples
from vllm_harness.strategies.gpus import DEFAULT_GPU
from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.strategies.kernel.corpus import covering_cases, edge_cases, main_cases, read_corpus
from vllm_harness.strategies.kernel.specs import KERNELS, KernelSpec, unknown_kernel
from vllm_harness.strategies.kernel.strategies import kernel_cases
from vllm_harness.strategies.operator.case import OperatorCase
from vllm_harness.strategies.operator.corpus import fixed_cases, seeded_cases
from vllm_harness.strategies.operator.specs import OPERATORS, OperatorSpec
from vllm_harness.strategies.plain import Table
from vllm_harness.suites.base import Suite, SuiteOptions
from vllm_harness.suites.kernels.oracles import ORACLES, AnyCase

_CASES_A_ROUND = 200
# Each of these is compiled for, which takes as long as thirty cases on the interpreter.
_COMPILED_A_ROUND, _LAYERS_A_ROUND = 3, 3


class KernelsSuite(Suite):
    NAME = "kernels"
    SHRINK_STEPS = 400
    CHECK_MINUTES, IS_DIVISIBLE = 4, True
    SOURCE = r"attention|triton|lora/ops|fused_moe|mamba/ops"

    def __init__(self, options: SuiteOptions, run: Callable[[Case], Outcome]) -> None:
        super().__init__(options, run)
        self._ran: collections.Counter[str] = collections.Counter()
        self._compiled = 0
        # The largest error of each kernel, as a share of its allowance.
        self._passing: dict[str, float] = {}
        self._failing: dict[str, float] = {}

    def worker(self, case: AnyCase) -> WorkerSpec:
        on_gpu = self.options.device == "cuda"
        if _is_compiled(case) and not on_gpu:
            return WorkerSpec("vllm_harness.inside.kernels.platform:compiled_handler")
        return WorkerSpec(
            "vllm_harness.inside.kernels.platform:kernel_handler",
            setup=(("device", self.options.device),),
            env=() if on_gpu else (("TRITON_INTERPRET", "1"),),
            real_gpu=on_gpu,
        )

    def timeout(self, case: AnyCase) -> float:
        """On a GPU, a case may have to wait for FlashInfer to compile."""
        return 900.0 if self.options.device == "cuda" else 180.0 if _is_compiled(case) else 60.0

    def oracles(self, case: Case) -> Sequence[Oracle]:
        return ORACLES if isinstance(case, AnyCase) else ()

    def check_cases(self) -> Sequence[Case]:
        on_gpu = self.options.device == "cuda"
        stored = read_corpus(production=False) + (read_corpus(production=True) if on_gpu else [])
        cases = [case for case in stored if case.kernel in self._specs]
        for spec in self._specs.values():
            if spec.name not in KERNELS:
                cases += covering_cases(spec) + (covering_cases(spec, production=True) if on_gpu else [])
        for spec in () if on_gpu else self._specs.values():
            cases += main_cases(spec) if _can_be_compiled(spec) else []
        cases += [case for spec in self._specs.values() if spec.name in KERNELS for case in edge_cases(spec)]
        return [*cases, *(case for spec in self._operators for case in fixed_cases(spec))]

    def fuzz_cases(self, seed: int, round_number: int) -> Sequence[Case]:
        """A kernel gets cases in proportion to the pairs of its features, and more if it is in focus."""
        weights = {name: len(spec.supports) ** 2 * self._interest(spec) for name, spec in self._specs.items()}
        production = self.options.device == "cuda" and round_number % 2 == 1
        drawn = [
            case
            for name, spec in self._specs.items()
            for case in draw_examples(
                kernel_cases(spec, production=production),
                count=max(5, _CASES_A_ROUND * (weights[name] + 1) // (sum(weights.values()) + 1)),
                seed=seed,
            )
        ]
        rng, operators = random.Random(seed), self._operators
        plain = [
            case
            for case in drawn
            if self.options.device == "cpu" and _can_be_compiled(self._specs[case.kernel])
        ]
        compiled = [
            dataclasses.replace(case, compiled=True)
            for case in rng.sample(plain, min(len(plain), _COMPILED_A_ROUND))
        ]
        layers = (
            rng.choices(operators, list(map(self._interest, operators)), k=_LAYERS_A_ROUND)
            if operators
            else []
        )
        return [
            *drawn,
            *compiled,
            *(case for spec in layers for case in seeded_cases(spec, rng.getrandbits(32))),
        ]

    def bears_on_run(self, case: AnyCase) -> bool:
        """A kernel has the defects of those that it calls."""
        reached = [self.options.kernel]
        for name in reached:
            reached += KERNELS[name].calls if name in KERNELS else ()
        return self.options.kernel is None or case.kernel in reached

    def observe(self, trial: Trial[AnyCase]) -> None:
        self._compiled += _is_compiled(trial.case) and trial.outcome.verdict != "unsupported"
        self._ran[trial.case.kernel] += trial.outcome.verdict != "unsupported"
        facts = facts_of(KernelFacts, trial.outcome) if trial.outcome.verdict == "accepted" else None
        if facts and facts["allowance"] and facts["error"] is not None:
            share = facts["error"] / facts["allowance"]
            largest = self._failing if facts["faults"] and share > 1 else self._passing
            largest[trial.case.kernel] = max(largest.get(trial.case.kernel, 0.0), share)

    def notes(self) -> Table:
        simulated = f"the CPU, {self._compiled:,} cases as compiled for an {DEFAULT_GPU}"
        where = "the GPU" if self.options.device == "cuda" else simulated
        nearest_miss = max(self._passing.values(), default=0.0)
        count = len(+self._ran)
        margin = (
            f"; no passing case used over {nearest_miss:.0%} of its allowed error" if self._passing else ""
        )
        lines = [f"{count} kernel{'' if count == 1 else 's'} ran on {where}{margin}"]
        return {
            "lines": lines,
            "cases_by_kernel": dict(self._ran),
            "nearest_miss": nearest_miss,
            "nearest_miss_by_kernel": dict(self._passing),
            "largest_fault_by_kernel": dict(self._failing),
        }

    def _interest(self, spec: KernelSpec | OperatorSpec) -> int:
        return 4 if any(word and word in spec.where for word in self.options.focus) else 1

    @functools.cached_property
    def _operators(self) -> list[OperatorSpec]:
        return [spec for spec in OPERATORS.values() if self.options.kernel in (None, spec.name)]

    @functools.cached_property
    def _specs(self) -> dict[str, KernelSpec]:
        chosen = self.options.kernel
        if chosen is None:
            return {
                name: spec
                for name, spec in KERNELS.items()
                if self.options.device == "cuda" or not spec.gpu_only
            }
        if chosen in KERNELS:
            return {chosen: KERNELS[chosen]}
        if chosen in OPERATORS:
            return {}
        if ":" not in chosen:
            raise HarnessError(unknown_kernel(chosen, OPERATORS))
        return {chosen: self._ask_for_spec(chosen)}

    def _ask_for_spec(self, name: str) -> KernelSpec:
        # No kernel takes this head size, so the worker only imports it.
        outcome = self.run(KernelCase(name, head_size=1, value_size=1))
        if outcome.message != OUTSIDE_DECLARATION:
            raise HarnessError(f"cannot test {name}: {outcome.message}")
        declared = facts_of(OwnKernelFacts, outcome)["declared"]
        return KernelSpec(
            name,
            declared["where"],
            frozenset(declared["supports"]),
            frozenset(declared["requires"]),
            head_sizes=tuple((key, value) for key, value in declared["head_sizes"]),
            block_sizes=tuple(declared["block_sizes"]),
        )


def _is_compiled(case: AnyCase) -> bool:
    return isinstance(case, OperatorCase) or case.compiled


def _can_be_compiled(spec: KernelSpec) -> bool:
    """A backend only calls kernels that have cases of their own, and `serve` compiles those calls."""
    return not spec.gpu_only and "/backends/" not in spec.where
