"""The state of this process's software GPU. Code outside this package reaches it through `SoftwareGpu`."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from vllm_harness.gpu.log import Log
from vllm_harness.gpu.models import GPUS, Gpu

Work = Callable[[], object]
ModeName = Literal["allocations", "shapes", "values"]
# In shapes mode, a larger tensor is never computed. Integers steer control flow, and so get more room.
LARGE_BYTES, LARGE_INTEGER_BYTES = 1 << 18, 16 << 20
_CONTEXT_BYTES = 520 << 20  # about what CUDA takes for itself, with torch's kernels loaded


@dataclass
class Capture:
    """A CUDA graph that is being captured. `cuda/streams.py` has the rules."""

    handle: int
    origin: int  # the stream on which it began
    strict_thread: int | None  # the thread in which CUDA refuses unsafe calls, unless the capture is relaxed
    work: list[Work] = field(default_factory=list)
    # For each stream in the capture: how many launches of each stream it has made or has waited for.
    clocks: dict[int, dict[int, int]] = field(default_factory=dict)


class ThreadState(threading.local):
    in_host_code = False  # what an operator's host code calls is not computed, since its result is
    skips_copies = False  # likewise for the copies that it asks of the CUDA runtime
    has_reference = False  # for the library call that is under way
    launches = 0  # of compiled kernels, so far
    capture_is_relaxed = False


@dataclass
class Device:
    gpu: Gpu = GPUS["H100"]
    count: int = 1
    folder: Path = Path()  # for files that last as long as the processes that share this GPU
    release: str = ""  # of vLLM's compiled operators
    name_of_file: Callable[[str], str | None] = lambda _: None
    current_stream: Callable[[], int] = lambda: 0
    around_replay: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    mode: ModeName = "values"
    sanitizes: bool = False
    rehearses: bool = False
    log: Log = field(default_factory=Log)
    allocated: int = 0
    captures: dict[int, Capture] = field(default_factory=dict)  # by each stream that takes part
    thread: ThreadState = field(default_factory=ThreadState)

    @property
    def values(self) -> bool:
        """Whether to compute every value. Of a rehearsal, only what it captures in a graph is used later."""
        return self.mode == "values" and (not self.rehearses or bool(self.captures))

    @property
    def memory(self) -> int:
        return self.gpu.cuda_memory_mib << 20

    @property
    def free(self) -> int:
        if self.mode == "allocations":
            return self.memory
        return max(0, self.memory - _CONTEXT_BYTES - self.allocated)

    def visible_count(self) -> int:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return self.count if visible is None else min(self.count, len([*filter(None, visible.split(","))]))

    def do(self, work: Work, stream: int | None = None) -> None:
        """Run `work` now, or record it if its stream is being captured. It must not keep tensors alive."""
        if self.captures and (capture := self.captures.get(self._or_current(stream))):
            capture.work.append(work)
        else:
            work()

    def note_launch(self, stream: int | None = None) -> None:
        """Count a launch or a copy, which the end of a capture must have waited for."""
        if self.captures and (capture := self.captures.get(own := self._or_current(stream))):
            capture.clocks[own][own] = capture.clocks[own].get(own, 0) + 1

    def _or_current(self, stream: int | None) -> int:
        return self.current_stream() if stream is None else stream

    def leave_uncomputed(self, what: str) -> None:
        """Log that `what` gave no values, if they were needed."""
        if self.mode == "values" and not self.rehearses:
            self.log.add_unsupported(what)

    def lacks(self, kernel: str, stream: int | None = None) -> None:
        """Log the launch of a kernel that cannot run here."""
        self.log.not_run.add(kernel)
        if not self.thread.has_reference:
            self.do(lambda: self.leave_uncomputed(kernel), stream)

    @contextlib.contextmanager
    def answered_by_reference(self) -> Iterator[None]:
        """Within this, a kernel that cannot run leaves nothing uncomputed."""
        before, self.thread.has_reference = self.thread.has_reference, True
        try:
            yield
        finally:
            self.thread.has_reference = before


DEVICE = Device()
