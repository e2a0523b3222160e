"""Our interpreter, with bounds checks, against Triton's own, on the same cases of vLLM's kernels."""

from pathlib import Path

import pytest

from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.strategies.kernel.corpus import read_corpus
from vllm_harness.strategies.kernel.specs import KERNELS
from vllm_harness.workers.pool import Pool

# The stock interpreter gets these wrong, or cannot run them; a relation would be timed only in part.
BEYOND_STOCK = {"bfloat16", "fp8_cache", "per_token_scales", "fp8_output", "high_pages", "relation"}


@pytest.fixture(scope="module")
def pool(pinned_target):
    workers = Pool(pinned_target, jobs=1)
    yield workers
    workers.close()


@pytest.mark.parametrize("kernel", ["unified", "decode", "mla_decode", "prefill", "prefix_prefill"])
def test_at_least_three_times_the_stock_interpreter(benchmark, pool, kernel):
    corpus = read_corpus(production=False)
    cases = [case for case in corpus if case.kernel == kernel and not case.own_features & BEYOND_STOCK][:8]
    assert cases

    def run(interpreter, cases):
        environment = (("TRITON_INTERPRET", "1"), ("PYTHONPATH", str(Path(__file__).parent)))
        spec = WorkerSpec("timed_interpreter:TimedInterpreter", (("interpreter", interpreter),), environment)
        return [pool.run(spec, case, timeout=300).facts for case in cases]

    for interpreter in ("ours", "stock"):  # imports are not part of the time
        run(interpreter, [KernelCase(kernel, **KERNELS[kernel].simplest_fields())])
    ours, stock = benchmark.pedantic(run, ("ours", cases), rounds=1), run("stock", cases)
    assert [bool(facts["faults"]) for facts in ours] == [bool(facts["faults"]) for facts in stock]
    ratio = sum(facts["seconds"] for facts in stock) / sum(facts["seconds"] for facts in ours)
    benchmark.extra_info["times the stock interpreter"] = round(ratio, 1)
    print(f"\n{kernel}: {ratio:.1f} times as fast, in CPU time, on {len(cases)} cases")
    assert ratio >= 3
