"""What a worker says about one case."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["accepted", "refused", "crashed", "unsupported"]
KERNEL_FAILURE = "KernelFailure"  # the `exception` of a kernel that cannot compile or fit
RUNNING_STAGES = ("compile", "serve")  # by then, vLLM has accepted the command, and it is too late to refuse
HANG = "Timeout"  # the `exception` and `template` of a case that outlasted its time limit


@dataclass(frozen=True)
class ErrorSite:
    """The statement that ended a case."""

    exception: str  # the exception's class, a signal's name, or HANG
    file: str = ""  # such as "vllm/config/vllm.py"
    function: str = ""
    line: int = 0  # for people and guard coverage; never part of an id
    statement: Literal["raise", "assert", "other"] = "other"
    template: str = ""  # the message without its values; for a bare assert, its expression
    traceback: str = ""
    expression: str = ""  # the source of what failed, if the statement has no message of its own

    @property
    def where(self) -> str:
        return f"{self.file}:{self.function}" if self.file else "worker"


@dataclass(frozen=True)
class ImportFailure:
    """A module of vLLM that could not be imported, whether or not vLLM went on without it."""

    module: str
    message: str
    site: ErrorSite


@dataclass(frozen=True)
class Outcome:
    """For `unsupported`, `message` is the cause: keep it free of values, since cases are counted by it."""

    verdict: Verdict
    stage: str
    message: str = ""
    error: ErrorSite | None = None
    warnings: tuple[str, ...] = ()
    chosen: dict[str, str] = field(default_factory=dict)  # runner, backend, graph_mode, speculator
    facts: dict[str, Any] = field(default_factory=dict)  # measurements for the suite's oracles, as JSON
    import_failures: tuple[ImportFailure, ...] = ()
