"""The scheduler suite's steps, with the shadow and the count of lines, against a bare loop's."""

import os
from pathlib import Path

from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.strategies.scheduler.corpus import seeded_traces
from vllm_harness.workers.pool import Pool

ENGINES = int(os.environ.get("SCHEDULER_ENGINES", "66"))


def test_at_least_half_the_rate_of_a_bare_loop(benchmark, pinned_target):
    pool, traces = Pool(pinned_target, jobs=1), seeded_traces(0, ENGINES)

    def run(loop, trace):
        setup = (("platform", "cuda"), ("plugins", "[]"), ("loop", loop))
        spec = WorkerSpec(
            "timed_scheduler:TimedScheduler", setup, (("PYTHONPATH", str(Path(__file__).parent)),)
        )
        return pool.run(spec, trace, timeout=60).facts

    try:  # in turns, so that both meet the same load
        pairs = benchmark.pedantic(
            lambda: [(run("suite", item), run("bare", item)) for item in traces], rounds=1
        )
    finally:
        pool.close()
    pairs = [pair for pair in pairs if all(pair)]
    assert len(pairs) > len(traces) / 2
    steps = sum(ours["steps"] for ours, _ in pairs)
    ours, bare = (steps / sum(facts["seconds"] for facts in side) for side in zip(*pairs, strict=True))
    benchmark.extra_info["share of a bare loop's rate"] = round(ours / bare, 2)
    print(f"\n{ours:,.0f} steps a CPU second against {bare:,.0f} ({ours / bare:.0%}), in {len(pairs)} traces")
    assert ours >= bare / 2
