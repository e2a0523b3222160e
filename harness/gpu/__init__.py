"""The software GPU: an NVIDIA GPU made of this machine's memory and CPU, below torch and Triton.

It imports nothing else of the harness, and knows nothing of cases or of vLLM's modules.

    gpu = install("H100", count=2, folder=scratch)   # before torch is imported
    with gpu.mode("values") as log:                  # for every thread, and for forked processes
        ...
    log.unsupported, log.faults, log.launches

*Host code* is the part of an operator that runs on the CPU: its checks, allocations and launches. It is
always the real one, and runs against stand-ins for CUDA's libraries (`cuda/`) that launch nothing. What its
kernels would have written is then computed: by torch's CPU kernels (`operators.py`), by a *reference* that we
wrote (`references/`), or, for Triton, by the kernel itself as machine code for this host (`triton/`).
Whatever none of these can compute is named in the log.

A *rehearsal* is a pass over dummy input whose results are thrown away, such as vLLM's profile run.
"""

from vllm_harness.gpu.machine import SoftwareGpu, install, installed

__all__ = ["SoftwareGpu", "install", "installed"]
