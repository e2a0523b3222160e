"""The simulated GPUs."""

from __future__ import annotations

import re
from dataclasses import dataclass

from vllm_harness.strategies.plain import suggestion


@dataclass(frozen=True)
class Gpu:
    name: str
    device_name: str  # as the driver reports it
    capability: tuple[int, int]
    memory_mib: int
    multiprocessors: int
    shared_memory: int  # the bytes that one block may use
    nvlink: bool

    @property
    def sm(self) -> int:
        return 10 * self.capability[0] + self.capability[1]


DEFAULT_GPU = "H100"
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("T4", "Tesla T4", (7, 5), 15360, 40, 65536, nvlink=False),
        Gpu("A100", "NVIDIA A100-SXM4-80GB", (8, 0), 81920, 108, 166912, nvlink=True),
        Gpu("A10G", "NVIDIA A10G", (8, 6), 23028, 80, 101376, nvlink=False),
        Gpu("L40S", "NVIDIA L40S", (8, 9), 46068, 142, 101376, nvlink=False),
        Gpu("H100", "NVIDIA H100 80GB HBM3", (9, 0), 81559, 132, 232448, nvlink=True),
        Gpu("B200", "NVIDIA B200", (10, 0), 183359, 148, 232448, nvlink=True),
        Gpu(
            "RTXPRO6000",
            "NVIDIA RTX PRO 6000 Blackwell Server Edition",
            (12, 0),
            97887,
            188,
            101376,
            nvlink=False,
        ),
    )
}


def find_gpu(name: str) -> Gpu:
    """By name or by architecture ("sm89"), in any letter case."""
    wanted = re.sub(r"[\s_-]", "", name).upper()
    for gpu in GPUS.values():
        if wanted in (gpu.name, f"SM{gpu.sm}"):
            return gpu
    choices = [*GPUS, *(f"SM{gpu.sm}" for gpu in GPUS.values())]
    hint = suggestion(wanted, choices)
    listing = "" if hint.startswith("expected") else f" There are: {', '.join(GPUS)}"
    raise ValueError(f"unknown GPU {name!r}; {hint}{listing}")
