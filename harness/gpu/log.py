"""What happened on the software GPU while one mode lasted."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import Literal, NoReturn, TypedDict

from vllm_harness.gpu.errors import Unsupported

FAULT_NAMES = {"stray": "an address outside its tensor", "race": "a race", "overflow": "a 32-bit overflow"}


class KernelFault(TypedDict):
    """Something wrong that a kernel did, which a real GPU may well let pass in silence."""

    kind: Literal["stray", "race", "overflow"]
    where: str  # the kernel's file, a colon, and its name
    line: int  # 0 for a compiled operator
    access: str
    argument: str
    detail: str


def fault_cause(fault: KernelFault) -> str:
    """Say what a fault is, without the numbers that differ from one launch to the next."""
    return f"{FAULT_NAMES[fault['kind']]} in a {fault['access']} through {fault['argument']}"


def fault_message(fault: KernelFault) -> str:
    return f"{fault_cause(fault)}, {fault['detail']}" + (f" (line {fault['line']})" if fault["line"] else "")


@dataclass
class Log:
    launches: collections.Counter[str] = field(default_factory=collections.Counter)  # by Triton kernel
    shared_memory: dict[str, int] = field(default_factory=dict)  # of the Triton kernels that may need much
    operators: set[str] = field(default_factory=set)  # compiled ones, whose host code ran
    not_run: set[str] = field(
        default_factory=set
    )  # what has no stand-in, so that even its checks did not run
    unsupported: set[str] = field(default_factory=set)  # what was needed, and gave no values
    misuses: set[str] = field(default_factory=set)  # calls whose result a reference knows to be garbage
    faults: list[KernelFault] = field(default_factory=list)

    def add_operator(self, name: str) -> None:
        self.operators.add(name)

    def add_unsupported(self, what: str) -> None:
        self.unsupported.add(what)

    def add_fault(self, fault: KernelFault) -> None:
        """Keep the first fault at each place."""
        if all((other["where"], other["line"]) != (fault["where"], fault["line"]) for other in self.faults):
            self.faults.append(fault)

    def refuse(self, reason: str) -> NoReturn:
        """Stop the program, which needs something that cannot even be pretended."""
        raise Unsupported(reason)

    def merge(self, other: Log) -> None:
        """Merge another rank's log into this one."""
        self.launches.update(other.launches)
        self.shared_memory |= other.shared_memory
        self.operators |= other.operators
        self.not_run |= other.not_run
        self.unsupported |= other.unsupported
        self.misuses |= other.misuses
        for fault in other.faults:
            self.add_fault(fault)
