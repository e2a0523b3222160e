"""The GPUs that can be simulated."""

from __future__ import annotations

from dataclasses import dataclass, replace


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
