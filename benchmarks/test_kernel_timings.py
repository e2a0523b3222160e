"""The time of each kernel that this environment has. `nox -s gpu` saves them, for `pytest-benchmark compare`.

Without a GPU the same code times a tiny case on the interpreter, which says nothing about a kernel's speed.
"""

import importlib.util
import os

import pytest
import torch

from vllm_harness.kernels import interpreter
from vllm_harness.kernels.adapters.registry import load_adapter
from vllm_harness.kernels.adapters.target import Lacks, recorded_calls
from vllm_harness.kernels.batch import Batch
from vllm_harness.kernels.paged_attention import paged_attention
from vllm_harness.kernels.problem import make_sequences
from vllm_harness.strategies.kernel.case import KernelCase, Request
from vllm_harness.strategies.kernel.specs import KERNELS

DEVICE = os.environ.get("KERNEL_TEST_DEVICE", "cpu")
ON_GPU = DEVICE == "cuda"
SPECS = [paged_attention.spec, *(KERNELS.values() if ON_GPU and importlib.util.find_spec("vllm") else ())]
WORKLOADS = {
    "decode": (Request(1, 4095),) * 32 if ON_GPU else (Request(1, 40),),
    "verify": (Request(4, 4092),) * 16 if ON_GPU else (Request(4, 40),),
    "prefill": (Request(2048),) * 2 if ON_GPU else (Request(20),),
}


def timed_cases():
    """Llama-3-8B's attention, or DeepSeek-V3's on eight GPUs, on each workload that a kernel takes."""
    for spec in SPECS:
        fields = spec.simplest_fields() | {"dtype": "bfloat16", "kv_heads": 8, "group": 4}
        if "latent_cache" in spec.requires:
            fields |= {"kv_heads": 1, "group": 16, "head_size": 576, "value_size": 512}
        else:
            fields |= {"head_size": 192, "value_size": 128} if fields["value_size"] else {"head_size": 128}
        if spec.writes_cache:
            fields["group"] = 1
        base = KernelCase(spec.name, **fields)
        for workload, requests in WORKLOADS.items():
            case = base.but(requests=requests)
            if case and not spec.objection(case):
                split = case.but(splits=8) if workload != "prefill" and "split" in spec.supports else None
                yield pytest.param(split or case, id=f"{spec.name.rpartition(':')[2]}-{workload}")


def one_launch(case):
    batch = Batch(case, make_sequences(case, DEVICE), DEVICE)
    adapter = load_adapter(case.kernel) if case.spec else paged_attention.adapter
    with recorded_calls() as calls:
        adapter(batch)
    assert case.spec or batch.output.isfinite().all()
    return calls[-1] if calls else lambda: adapter(batch)


def without_python(launch):
    """As a CUDA graph, since the Python around a small kernel takes longer than the kernel."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()

    def replay():
        graph.replay()
        torch.cuda.synchronize()

    return replay


@pytest.mark.parametrize("case", list(timed_cases()))
def test_kernel_time(benchmark, case):
    if not ON_GPU:
        interpreter.install()
    try:
        launch = one_launch(case)
    except Lacks as gap:
        pytest.skip(str(gap))
    benchmark.group = "prefill" if case.requests[0].query > 8 else f"{case.requests[0].query} a request"
    benchmark.extra_info["device"] = torch.cuda.get_device_name() if ON_GPU else "interpreter"
    benchmark.pedantic(
        without_python(launch) if ON_GPU else launch, rounds=50 if ON_GPU else 1, warmup_rounds=1
    )
