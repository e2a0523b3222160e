"""Runs a random sample of vLLM's own CUDA tests on the software GPU. In a source distribution or a checkout:

    vllm-harness exec -- python PATH/TO/run.py --seed 1 RESULTS.jsonl

The files are those under tests/ that use CUDA and load no weights from the Hub. From each, it draws a few
test functions, and one set of parameters for each. An interrupted run goes on from its results file.
"""

import argparse
import collections
import json
import multiprocessing
import os
import random
import re
import signal
import sys
import time
from pathlib import Path

import pytest

USES_CUDA = re.compile(r"\bcuda\b|is_cuda|device_type|DEVICE_TYPE")
LOADS_WEIGHTS = re.compile(
    r"\b(vllm_runner|hf_runner|VllmRunner|HfRunner|Remote\w+Server|snapshot_download|hf_hub_download|lm_eval"
    r"|compare_(two|all)_settings|\w+_lora_files|from_engine_args|from_vllm_config)\b"
    r"|\b(LLM|AsyncLLM|LLMEngine|EngineCore)\(|Model\w*\.from_pretrained"
)
SECONDS_A_TEST, SECONDS_A_FILE = 120, 300


class Sample:
    """A pytest plugin that draws the tests of one file, and writes down how each ends."""

    def __init__(self, file, options):
        self.file, self.options, self.outcomes = file, options, {}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        functions, draw = collections.defaultdict(list), random.Random(f"{self.options.seed} {self.file}")
        for item in items:
            functions[item.nodeid.partition("[")[0]].append(item)
        names = draw.sample(sorted(functions), min(self.options.each, len(functions)))
        items[:] = [draw.choice(functions[name]) for name in names]

    def pytest_collectreport(self, report):
        if not report.passed:
            self.write(report.nodeid, report)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.write(report.nodeid, report)

    def write(self, test, report):
        why = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext[-3000:]
        outcome = "unsupported" if report.skipped and why.startswith("unsupported:") else report.outcome
        note(self.options, self.file, test, outcome, why)


def note(options, file, test, outcome, why=""):
    with options.results.open("a") as results:
        results.write(json.dumps({"file": file, "test": test, "outcome": outcome, "why": why}) + "\n")


def run_file(file, options):
    """Each file gets a fork of this process, which has paid for the imports."""
    if (child := os.fork()) == 0:
        os.setpgid(0, 0)
        multiprocessing.current_process().daemon = False  # so that its tests may start processes
        log = os.open(options.results.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for stream in (1, 2):
            os.dup2(log, stream)
        flags = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--timeout={SECONDS_A_TEST}"]
        pytest.main([file, *flags], plugins=[Sample(file, options)])
        sys.stdout.flush()
        os._exit(0)
    deadline = time.monotonic() + SECONDS_A_FILE
    while not (ended := os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
        if time.monotonic() > deadline:
            break
        time.sleep(0.1)
    os.killpg(child, signal.SIGKILL)
    os.waitpid(child, 0)
    if not ended or ended.si_status:
        note(options, file, file, "failed", f"it died of signal {ended.si_status}" if ended else "it hung")
    note(options, file, "", "done")


def read(options):
    return list(map(json.loads, options.results.read_text().splitlines())) if options.results.exists() else []


def summarise(rows):
    """A test counts once, and as failed if any of its phases did."""
    tests = {}
    for row in rows:
        if row["outcome"] != "done" and tests.get(row["test"], {}).get("outcome") != "failed":
            tests[row["test"]] = row
    counts = collections.Counter(row["outcome"] for row in tests.values())
    judged = counts.total() - counts["skipped"]
    reasons = collections.Counter(
        row["why"][:110] for row in tests.values() if row["outcome"] == "unsupported"
    )
    for reason, count in reasons.most_common():
        print(f"{count:4} {reason}")
    for test in (test for test, row in tests.items() if row["outcome"] == "failed"):
        print(f"failed: {test}")
    shares = (
        f"{counts[name]} {name} ({counts[name] / judged:.1%})" for name in ("passed", "unsupported", "failed")
    )
    print(f"Of {judged} tests that vLLM does not skip: {', '.join(shares)}. It skips {counts['skipped']}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--files", type=int, default=150)
    parser.add_argument("--each", type=int, default=3, help="tests from each file")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    texts = {str(path): path.read_text() for path in sorted(Path("tests").rglob("test_*.py"))}
    eligible = [
        file for file, text in texts.items() if USES_CUDA.search(text) and not LOADS_WEIGHTS.search(text)
    ]
    files = random.Random(options.seed).sample(eligible, options.files)
    print(f"{len(files)} of {len(eligible)} files", flush=True)
    sys.path.insert(0, str(Path.cwd()))
    __import__("tests.conftest")
    done = {row["file"] for row in read(options) if row["outcome"] == "done"}
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        pool.starmap(run_file, [(file, options) for file in files if file not in done], chunksize=1)
    summarise(read(options))


if __name__ == "__main__":
    main()
