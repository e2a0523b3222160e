"""The kernels suite: attention kernels against a float64 reference."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence

from vllm_harness.errors import HarnessError
from vllm_harness.records.facts import facts_of
from vllm_harness.records.facts.kernel import OUTSIDE_DECLARATION, KernelFacts, OwnKernelFacts
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Oracle, Trial
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.draw import draw_examples
from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.strategies.kernel.corpus import covering_cases, read_corpus
from vllm_harness.strategies.kernel.specs import KERNELS, KernelSpec, unknown_kernel
from vllm_harness.strategies.kernel.strategies import kernel_cases
from vllm_harness.strategies.plain import Table
from vllm_harness.suites.base import Suite, SuiteOptions
from vllm_harness.suites.kernels.oracles import ORACLES

_CASES_A_ROUND = 200


class KernelsSuite(Suite):
    NAME = "kernels"
    SHRINK_STEPS = 400
    SOURCE = r"attention|triton"

    def __init__(self, options: SuiteOptions, run: Callable[[Case], Outcome]) -> None:
        super().__init__(options, run)
        self._ran: collections.Counter[str] = collections.Counter()
        # The largest error of each kernel, as a share of its allowance.
        self._passing: dict[str, float] = {}
        self._failing: dict[str, float] = {}

    def worker(self, case: KernelCase) -> WorkerSpec:
        on_gpu = self.options.device == "cuda"
        return WorkerSpec(
            "vllm_harness.inside.kernels.platform:kernel_handler",
            setup=(("device", self.options.device),),
            env=() if on_gpu else (("TRITON_INTERPRET", "1"),),
            real_gpu=on_gpu,
        )

    def timeout(self, case: KernelCase) -> float:
        """On a GPU, a case may have to wait for FlashInfer to compile."""
        return 900.0 if self.options.device == "cuda" else 60.0

    def oracles(self, case: Case) -> Sequence[Oracle]:
        return ORACLES if isinstance(case, KernelCase) else ()

    def check_cases(self) -> Sequence[Case]:
        on_gpu = self.options.device == "cuda"
        stored = read_corpus(production=False) + (read_corpus(production=True) if on_gpu else [])
        cases = [case for case in stored if case.kernel in self._specs]
        for spec in self._specs.values():
            if spec.name not in KERNELS:
                cases += covering_cases(spec) + (covering_cases(spec, production=True) if on_gpu else [])
        return cases

    def fuzz_cases(self, seed: int, round_number: int) -> Sequence[Case]:
        """A kernel gets cases in proportion to the pairs of its features, and more if it is in focus."""
        weights = {name: len(spec.supports) ** 2 * self._interest(spec) for name, spec in self._specs.items()}
        production = self.options.device == "cuda" and round_number % 2 == 1
        return [
            case
            for name, spec in self._specs.items()
            for case in draw_examples(
                kernel_cases(spec, production=production),
                count=max(5, _CASES_A_ROUND * (weights[name] + 1) // (sum(weights.values()) + 1)),
                seed=seed,
            )
        ]

    def bears_on_run(self, case: KernelCase) -> bool:
        """A kernel has the defects of those that it calls."""
        reached = [self.options.kernel]
        for name in reached:
            reached += KERNELS[name].calls if name in KERNELS else ()
        return self.options.kernel is None or case.kernel in reached

    def observe(self, trial: Trial[KernelCase]) -> None:
        self._ran[trial.case.kernel] += trial.outcome.verdict != "unsupported"
        facts = facts_of(KernelFacts, trial.outcome) if trial.outcome.verdict == "accepted" else None
        if facts and facts["allowance"] and facts["error"] is not None:
            share = facts["error"] / facts["allowance"]
            largest = self._failing if facts["faults"] and share > 1 else self._passing
            largest[trial.case.kernel] = max(largest.get(trial.case.kernel, 0.0), share)

    def notes(self) -> Table:
        where = "the GPU" if self.options.device == "cuda" else "Triton's interpreter"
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

    def _interest(self, spec: KernelSpec) -> int:
        return 4 if any(word and word in spec.where for word in self.options.focus) else 1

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
        if ":" not in chosen:
            raise HarnessError(unknown_kernel(chosen))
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
