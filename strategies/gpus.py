"""The simulated GPUs."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from vllm_harness.strategies.plain import suggestion


@dataclass(frozen=True)
class Gpu:
    name: str
    device_name: str  # as the driver reports it
    capability: tuple[int, int]
    memory_mib: int  # as nvidia-smi shows it
    cuda_memory_mib: int  # what the driver leaves of that to CUDA, which is what vLLM plans with
    multiprocessors: int
    nvlink: bool = False

    @property
    def sm(self) -> int:
        return 10 * self.capability[0] + self.capability[1]

    @property
    def shared_memory(self) -> int:
        """The bytes that one block may use."""
        return {75: 65536, 80: 166912, 90: 232448, 100: 232448, 103: 232448}.get(self.sm, 101376)

    def with_memory(self, mib: int) -> Gpu:
        """Return this GPU with another amount of memory; for 0, with its own."""
        return replace(self, memory_mib=mib, cuda_memory_mib=mib) if mib else self


DEFAULT_GPU = "H100"
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("T4", "Tesla T4", (7, 5), 15360, 14913, 40),
        Gpu("A100", "NVIDIA A100-SXM4-80GB", (8, 0), 81920, 81153, 108, nvlink=True),
        Gpu("A10G", "NVIDIA A10G", (8, 6), 23028, 22588, 80),
        Gpu("L40S", "NVIDIA L40S", (8, 9), 46068, 45458, 142),
        Gpu("H100", "NVIDIA H100 80GB HBM3", (9, 0), 81559, 81079, 132, nvlink=True),
        Gpu("B200", "NVIDIA B200", (10, 0), 183359, 182632, 148, nvlink=True),
        Gpu("RTXPRO6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition", (12, 0), 97887, 97250, 188),
        Gpu("A100-40GB", "NVIDIA A100-SXM4-40GB", (8, 0), 40960, 40441, 108, nvlink=True),
        Gpu("RTX3090", "NVIDIA GeForce RTX 3090", (8, 6), 24576, 24124, 82),
        Gpu("L4", "NVIDIA L4", (8, 9), 23034, 22563, 58),
        Gpu("L20", "NVIDIA L20", (8, 9), 46068, 45458, 92),
        Gpu("RTX4090", "NVIDIA GeForce RTX 4090", (8, 9), 24564, 24080, 128),
        Gpu("H20", "NVIDIA H20", (9, 0), 97871, 97356, 78, nvlink=True),
        Gpu("H200", "NVIDIA H200", (9, 0), 143771, 143156, 132, nvlink=True),
        Gpu("GB200", "NVIDIA GB200", (10, 0), 189471, 188742, 152, nvlink=True),
        Gpu("B300", "NVIDIA B300 SXM6 AC", (10, 3), 275040, 274114, 148, nvlink=True),
        Gpu("RTX5090", "NVIDIA GeForce RTX 5090", (12, 0), 32607, 32109, 170),
        Gpu("GB10", "NVIDIA GB10", (12, 1), 122570, 122570, 48),  # its memory is the host's
    )
}
# One of each generation, for the fixed cases: each GPU costs a worker. A search draws from all.
CHECKED_GPUS = ("T4", "A100", "A10G", "L40S", "H100", "B200", "RTXPRO6000")

_ALSO_CALLED = {"A10080GB": "A100", "H10080GB": "H100", "DGXSPARK": "GB10"}
_AMD = re.compile(r"AMD|ROCM|RADEON|INSTINCT|MI\d|GFX\d|RX\d")


def _bare(name: str) -> str:
    return re.sub(r"NVIDIA|GEFORCE|TESLA|SXM\d?|[\W_]", "", name.upper())


# Where several share a name, as they do an architecture, the first in the table has it.
_BY_NAME = {
    name: gpu
    for gpu in reversed(GPUS.values())
    for name in (_bare(gpu.name), _bare(gpu.name).removeprefix("RTX"), _bare(gpu.device_name), f"SM{gpu.sm}")
} | {name: GPUS[own] for name, own in _ALSO_CALLED.items()}


def find_gpu(name: str) -> Gpu:
    """By its name as people or drivers write it ("RTX 4090"), or by its architecture ("sm89")."""
    if found := GPUS.get(name) or _BY_NAME.get(wanted := _bare(name)):
        return found
    if _AMD.match(wanted):
        raise ValueError(f"{name!r} is an AMD GPU, and those are out of scope: only NVIDIA's are simulated")
    hint = suggestion(wanted, [*GPUS, *dict.fromkeys(f"SM{gpu.sm}" for gpu in GPUS.values())])
    listing = "" if hint.startswith("expected") else f" There are: {', '.join(GPUS)}"
    raise ValueError(f"unknown GPU {name!r}; {hint}{listing}")


def parse_memory(text: str) -> int:
    """Return the MiB in the likes of "24GiB", "24 GB" and "23028MiB". A GPU's "GB" is a GiB."""
    match = re.fullmatch(r"(\d*\.?\d+)\s*(?:([mg])(?:i?b?))?", text.strip().lower())
    mib = int(float(match[1]) * (1 if match[2] == "m" else 1024)) if match else 0
    if not 1024 <= mib <= 1 << 20:
        raise ValueError(
            f"{text!r} is not a GPU's memory; write it like 24GiB or 23028MiB, from 1 to 1024 GiB"
        )
    return mib
