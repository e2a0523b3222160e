"""The state of the software GPU: which one it is, what it holds, and what it has and has not done."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from vllm_harness.records.facts.engine import DeviceLog, KernelFault
from vllm_harness.records.outcome import Outcome
from vllm_harness.strategies.gpus import DEFAULT_GPU, GPUS, Gpu

Work = Callable[[], object]
# In shapes mode, a tensor of more is never computed. Integers steer control flow, and so get more room.
LARGE_BYTES, LARGE_INTEGER_BYTES = 1 << 18, 16 << 20
_CONTEXT_BYTES = 520 << 20  # about what CUDA takes for itself, with torch's kernels loaded


@dataclass
class Device:
    """The kind of GPU is fixed before vLLM is imported, which keeps some answers. The rest may change."""

    gpu: Gpu = GPUS[DEFAULT_GPU]
    gpus: int = 8
    is_real: bool = False  # the machine's own GPU is used, and nothing stands in for it
    computes: bool = False  # otherwise shapes, and only the small tensors that steer control flow have values
    rehearses: bool = False  # vLLM runs the model on dummy input, so only what it captures needs values
    has_reference: bool = False  # for the library call that is under way
    poisons: bool = False
    runs_kernels: bool = True  # otherwise Triton is not even asked to compile
    allocated: int = 0
    is_bounded: bool = True  # an allocation fails once the memory is full
    capture: list[Work] | None = None
    capture_status: ctypes.c_int = field(default_factory=ctypes.c_int)
    copies_itself: bool = False  # an operator of torch's is running, whose copies are done for it
    compiled_launches: int = 0
    launches: collections.Counter[str] = field(default_factory=collections.Counter)  # by Triton kernel
    shared_memory: dict[str, int] = field(default_factory=dict)
    operators: set[str] = field(default_factory=set)  # compiled ones, whose host code ran
    not_run: set[str] = field(
        default_factory=set
    )  # what has no stand-in, so that even its checks did not run
    not_computed: set[str] = field(default_factory=set)  # what gave no values, though values were wanted
    misuses: set[str] = field(default_factory=set)  # calls whose result a reference knows to be garbage
    faults: list[KernelFault] = field(default_factory=list)

    @property
    def values(self) -> bool:
        return self.computes and (not self.rehearses or self.capture is not None)

    @property
    def memory(self) -> int:
        return self.gpu.cuda_memory_mib << 20

    @property
    def free(self) -> int:
        return max(0, self.memory - _CONTEXT_BYTES - self.allocated) if self.is_bounded else self.memory

    def visible_gpus(self) -> int:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return min(self.gpus, len(visible.split(","))) if visible else self.gpus

    def do(self, work: Work) -> None:
        """Now; or, while a graph is captured, on each replay. So it may hold addresses, but no tensor."""
        if self.capture is None:
            work()
        else:
            self.capture.append(work)

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """What it leaves uncomputed is thrown away by vLLM too."""
        before, self.rehearses = (self.rehearses, set(self.not_computed)), True
        try:
            yield
        finally:
            self.rehearses, self.not_computed = before

    def log(self) -> DeviceLog:
        return DeviceLog(
            launches=dict(sorted(self.launches.items())),
            shared_memory=self.shared_memory,
            operators=sorted(self.operators),
            not_run=sorted(self.not_run),
            not_computed=sorted(self.not_computed) if self.values else [],
            kernel_faults=self.faults,
        )

    def add_log(self, log: DeviceLog) -> None:
        """Another rank's."""
        self.launches.update(log["launches"])
        self.shared_memory |= log["shared_memory"]
        self.operators.update(log["operators"])
        self.not_run.update(log["not_run"])
        self.not_computed.update(log["not_computed"])
        self.faults += [fault for fault in log["kernel_faults"] if fault not in self.faults]

    def unless_not_computed(self, outcome: Outcome) -> Outcome:
        """Even an error may come from a value that was never computed."""
        if self.computes and self.not_computed:
            return Outcome("unsupported", "run", f"no reference for {', '.join(sorted(self.not_computed))}")
        return outcome

    @contextlib.contextmanager
    def answered_by_reference(self, answered: bool = True) -> Iterator[None]:
        """Within, a kernel that cannot be built leaves nothing uncomputed."""
        before, self.has_reference = self.has_reference, self.has_reference or answered
        try:
            yield
        finally:
            self.has_reference = before

    def lacks(self, what: str) -> None:
        self.not_run.add(what)
        if not self.has_reference:
            self.do(lambda: self.not_computed.add(what))


DEVICE = Device()
