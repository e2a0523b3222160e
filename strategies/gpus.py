"""Which of the simulated GPUs cases use, and how users name them."""

from __future__ import annotations

import re

from vllm_harness.gpu.models import GPUS, Gpu
from vllm_harness.strategies.plain import suggestion

__all__ = ["CHECKED_GPUS", "DEFAULT_GPU", "GPUS", "Gpu", "find_gpu", "parse_memory"]

DEFAULT_GPU = "H100"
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
