"""The simulated machine has a CUDA toolkit, compilers and FlashInfer's kernels, whatever this one has."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path
from typing import Any

import torch

from vllm_harness.gpu.cuda.stand_ins import write_once
from vllm_harness.gpu.device import DEVICE
from vllm_harness.gpu.errors import passes_on
from vllm_harness.gpu.patching import replace

_PROGRAMS = ("nvcc", "ninja", "cc", "gcc", "c++", "g++", "clang", "clang++", "numactl", "cuobjdump")
_QUESTIONS = {"--version", "-V", "-v", "--list-gpu-arch", "-Wl,-t"}  # the last is ctypes's, for a library
# DeepGEMM's C++ calls nvcc for each kernel. Given a file in return, it goes on to its launch and its checks.
_WRITE_CUBIN = 'for word; do case "$word" in *.cubin) echo unbuilt > "$word";; esac; done\n'
_ONE_KERNEL = "STT_FUNC STB_GLOBAL STO_ENTRY kernel"


def simulate_toolchain() -> None:
    """vLLM chooses backends by which programs it finds. Ours can only say their version."""
    folder = DEVICE.folder / "toolkit" / "bin"
    version = f"Cuda compilation tools, release {torch.version.cuda}, V{torch.version.cuda}.0"
    for name in _PROGRAMS:
        answer = {"nvcc": version, "cuobjdump": _ONE_KERNEL}.get(name, f"{name} 13.0.0")
        write_once(folder / name, f"#!/bin/sh\necho '{answer}'\n{_WRITE_CUBIN * (name == 'nvcc')}".encode)
    os.environ["CUDA_HOME"] = str(folder.parent)
    os.environ["PATH"] = os.pathsep.join([str(folder), os.environ.get("PATH", os.defpath)])
    os.environ.setdefault("VLLM_HAS_FLASHINFER_CUBIN", "1")  # else vLLM asks the network for them
    start = subprocess.Popen.__init__

    @passes_on
    def start_unless_building(process: Any, args: Any, *rest: Any, **options: Any) -> None:
        words = [str(word) for word in args] if isinstance(args, list | tuple) else str(args).split()
        if words and Path(words[0]).name in _PROGRAMS and _QUESTIONS.isdisjoint(words):
            DEVICE.log.refuse("a library builds an extension")
        start(process, args, *rest, **options)

    replace(subprocess.Popen, "__init__", start_unless_building)
