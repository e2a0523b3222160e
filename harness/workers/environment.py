"""The environment variables of a worker: a few of the user's, and those that keep it offline and tidy."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path
from typing import Any

from vllm_harness.files.cache import cache_folder
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.targets.fingerprints import by_operator
from vllm_harness.targets.target import Target

# Nothing else is inherited: a VLLM_* switch in the user's shell would change verdicts unseen, and a token
# that a worker never has cannot reach a report.
_INHERITED = ("PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "OPENBLAS_CORETYPE")
_INHERITED_ON_GPU = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CC", "CXX", "CUDA_HOME")
_PACKAGES = ("vllm_harness", "vllm_harness.strategies", "vllm_harness.kernels", "vllm_harness.golden")


def own_packages() -> dict[str, Path]:
    """The folders from which a worker imports the harness."""
    return {name: Path(import_module(name).__file__ or "").parent for name in _PACKAGES}


def where_to_import(target: Target, *extras: Path | None) -> dict[str, Any]:
    """Return what boot.py needs to import the harness and the target. `extras` hold more packages."""
    return {
        "packages": {name: str(folder) for name, folder in own_packages().items()},
        "overlay": str(target.package.parent) if target.base else "",
        "extras": [str(folder) for folder in (*extras, target.extras) if folder],
        "declared": None if target.schemas is None else by_operator(target.schemas),
    }


def worker_environment(spec: WorkerSpec, scratch: Path) -> dict[str, str]:
    inherited = _INHERITED + (_INHERITED_ON_GPU if spec.real_gpu else ())
    return {
        **{name: os.environ[name] for name in inherited if name in os.environ},
        **({} if spec.real_gpu else {"CUDA_VISIBLE_DEVICES": ""}),
        **dict.fromkeys(("HOME", "TMPDIR", "VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT"), str(scratch)),
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
        **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # as the `vllm` command sets it, before all else
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # Merely importing this dependency of vLLM would start minutes of C++ builds in the background.
        "HUMMING_DISABLE_PARALLEL_BUILD": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "TRITON_CACHE_DIR": str(cache_folder("triton")),
        "FLASHINFER_WORKSPACE_BASE": str(cache_folder("flashinfer") if spec.real_gpu else scratch),
        "PYTHONHASHSEED": "0",
        "PYTHONPYCACHEPREFIX": str(cache_folder("bytecode")),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
        **dict(spec.env),
    }
