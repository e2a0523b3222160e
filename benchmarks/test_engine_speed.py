"""What the harness adds to vLLM's own cost. Each goal is a ratio within one run, or a generous bound."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest

from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.strategies import EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.strategies.engine.runs import run_case
from vllm_harness.workers.environment import worker_environment

CASES, TURNS = 100, 15
# Real vLLM with the simulated GPU and nothing else of ours: no worker, no isolation, no reading of results.
BARE = """
import sys
sys.path.insert(0, sys.argv[1])
from vllm_harness.inside.vllm_on_gpu import install_in_worker
from vllm_harness.strategies.gpus import GPUS
install_in_worker(GPUS["H100"], count=8)
from vllm_harness.inside.engine.simulation import import_vllm_on
import_vllm_on({"gpu": "H100", "platform": "cuda", "plugins": "[]"})
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
def build(seed):
    arguments = parser.parse_args(["--model", "model", "--skip-tokenizer-init", "--seed", str(seed)])
    AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
build(0)
for line in sys.stdin:
    for seed in range(int(line)):
        build(seed)
    print("done", file=sys.stderr, flush=True)
"""


@pytest.fixture
def start_bare(pinned_target, tmp_path):
    """Starts a process that builds one config, and then as many as each line of its input says."""
    root = Path(__file__).parents[1]
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(PROFILES["dense"]))
    package = tmp_path / "path" / "vllm_harness"
    package.mkdir(parents=True)
    for entry in (*(root / "harness").iterdir(), root / "strategies"):
        (package / entry.name).symlink_to(entry)

    def start():
        return subprocess.Popen(
            [pinned_target.python, "-c", BARE, package.parent],
            cwd=tmp_path,
            env=worker_environment(WorkerSpec(""), tmp_path),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


def seconds_of(job):
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def test_config_cases_against_a_bare_loop(benchmark, pinned, start_bare):
    """The two take turns, since the speed of a shared machine drifts."""
    cases = [EngineCase(options={"seed": seed}, upto="config") for seed in range(CASES)]
    bare_seconds = []

    def bare_turn():
        print(CASES, file=bare.stdin, flush=True)
        assert "done\n" in iter(bare.stderr)

    with start_bare() as bare:
        benchmark.pedantic(
            lambda: [pinned.run(case) for case in cases],
            setup=lambda: bare_seconds.append(seconds_of(bare_turn)),
            rounds=TURNS,
            warmup_rounds=1,
        )
    ours, theirs = CASES / benchmark.stats["median"], CASES / statistics.median(bare_seconds[1:])
    report(
        benchmark,
        f"{ours:.0f} cases a second, {ours / theirs:.0%} of the bare loop's {theirs:.0f}; goal: 85%",
    )


def test_warm_build(benchmark, pinned):
    outcome = benchmark.pedantic(pinned.run, (EngineCase(),), rounds=10, warmup_rounds=3)
    assert outcome.verdict == "accepted"
    report(benchmark, f"{benchmark.stats['median']:.2f} s a build; goal: 1 s")


def test_warm_serve(benchmark, pinned):
    outcome = benchmark.pedantic(pinned.run, (EngineCase(upto="serve"),), rounds=10, warmup_rounds=3)
    assert outcome.verdict == "accepted"
    report(benchmark, f"{benchmark.stats['median']:.2f} s to start and serve, without Dynamo; goal: 1.5 s")


def test_warm_run(benchmark, pinned):
    case = run_case(EngineCase(), "dense")
    assert benchmark.pedantic(pinned.judge, ("config", case), rounds=5, warmup_rounds=3) == []
    report(benchmark, f"{benchmark.stats['median']:.2f} s to start, serve and compare; goal: 2 s")


def test_try_against_a_fresh_process(benchmark, pinned_target, start_bare):
    command = [
        sys.executable,
        "-P",
        "-m",
        "vllm_harness.cli",
        "try",
        *pinned_target.arguments(),
        "--upto=build",
        "--",
        "dense",
    ]

    def one_config():
        with start_bare() as bare:
            bare.communicate()
        assert bare.returncode == 0

    benchmark.pedantic(subprocess.run, (command,), {"check": True, "capture_output": True}, rounds=2)
    ours, theirs = benchmark.stats["min"], min(seconds_of(one_config) for _ in range(2))
    report(
        benchmark,
        f"try takes {ours:.1f} s, {ours / theirs:.2f} times a fresh process's {theirs:.1f} s; goal: 1.5",
    )


def report(benchmark, line):
    benchmark.extra_info["result"] = line
    print(f"\n{line}")
