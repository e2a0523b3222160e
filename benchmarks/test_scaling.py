"""How a search grows with workers and with cases. The figures in seconds need an idle machine."""

import collections
import contextlib
import itertools
import os
import re
import threading
import time
from pathlib import Path

import pytest

from vllm_harness.commands.fuzz import Interrupted, run_fuzz
from vllm_harness.records.events import CaseFinished
from vllm_harness.records.report import Report
from vllm_harness.records.suite_names import SEARCH_SUITES
from vllm_harness.runner.campaign.folder import Campaign
from vllm_harness.runner.search import Search
from vllm_harness.runner.session import Session
from vllm_harness.runner.triage import Triage
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.suites.config.plan import ConfigSuite

FEW_CASES = int(os.environ.get("FEW_CASES", "2000"))


def memory():
    """Proportional set sizes in bytes, by process group: ours under 0, and each worker's with its child."""
    workers = {int(pid) for file in Path("/proc/self/task").glob("*/children") for pid in _read(file).split()}
    sizes = collections.Counter({0: _size("self")})
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(ProcessLookupError):
            if (group := os.getpgid(int(folder.name))) in workers:
                sizes[group] += _size(folder.name)
    return sizes


def _read(path):
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def _size(pid):
    """Files mapped by other workers too are counted in full, as if this one ran alone."""
    fields = dict(re.findall(r"(\w+):\s+(\d+) kB", _read(Path(f"/proc/{pid}/smaps_rollup"))))
    if not fields:
        return 0
    own_files = int(fields["Rss"]) - int(fields["Anonymous"])
    leads = pid == "self" or _read(Path(f"/proc/{pid}/stat")).rpartition(")")[2].split()[2:3] == [pid]
    return (int(fields["Pss_Anon"]) + (own_files if leads else 0)) << 10


@contextlib.contextmanager
def sampled_memory():
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(1):
            samples.append(memory())

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def is_plain_config(case):
    """One kind of worker and one stage, so that every stretch of a search costs about the same."""
    return (case.upto, case.gpu, case.platform) == ("config", EngineCase().gpu, "cuda")


@pytest.mark.parametrize("suite", ["config", "kernels"])
def test_two_workers_reach_1_7_times_one(benchmark, pinned_target, suite):
    def seconds(jobs):
        with Session(pinned_target, jobs=jobs) as session:
            search = Search(session, suite, Report("fuzz", {}))
            cases = search.suite.fuzz_cases(1, search.suite.FIXED_ROUNDS)
            cases = list(filter(is_plain_config, cases)) if suite == "config" else cases
            search.run(cases)
            # A second worker starts only once waiting has cost some seconds, and then has to import vLLM.
            while len(memory()) <= jobs:
                search.run(cases)
            search.run(cases)
            began = time.perf_counter()
            search.run(cases)
            return time.perf_counter() - began

    one, two = seconds(1), benchmark.pedantic(seconds, (2,), rounds=1)
    benchmark.extra_info.update(one=one, two=two)
    print(f"{suite}: {one:.1f} s with one worker, {two:.1f} s with two: {one / two:.2f} times")
    assert one / two >= 1.7


def test_ten_times_the_cases_take_elevenfold_time_and_a_fifth_more_memory_at_most(
    benchmark, pinned_target, tmp_path, monkeypatch
):
    drawn = ConfigSuite.fuzz_cases

    def steady_cases(suite, seed, number):
        return list(filter(is_plain_config, drawn(suite, seed, number + suite.FIXED_ROUNDS)))

    monkeypatch.setattr(ConfigSuite, "fuzz_cases", steady_cases)
    # Most shrinking comes early, and would make the later cases look cheap.
    monkeypatch.setattr(Triage, "_settle", lambda triage, sightings: triage.record(*sightings[0]))
    marks, counter = [], itertools.count()

    with Session(pinned_target, jobs=1) as session, sampled_memory() as samples:

        def listen(event):
            if isinstance(event, CaseFinished) and next(counter) in (0, FEW_CASES, 10 * FEW_CASES):
                marks.append((time.perf_counter(), max(sample.total() for sample in [*samples, memory()])))
                if len(marks) == 3:
                    raise KeyboardInterrupt

        def search():
            with Campaign(tmp_path).locked() as campaign, pytest.raises(Interrupted):
                run_fuzz(session, "config", 7200, 1, listener=listen, campaign=campaign)

        benchmark.pedantic(search, rounds=1)

    (start, _), (few, few_bytes), (many, many_bytes) = marks
    time_ratio, memory_ratio = (many - start) / (few - start), many_bytes / few_bytes
    benchmark.extra_info.update(time_ratio=time_ratio, memory_ratio=memory_ratio)
    print(
        f"time: {few - start:.0f} s, {many - start:.0f} s; peak memory: {few_bytes:,}, {many_bytes:,} bytes"
    )
    assert time_ratio <= 11
    assert memory_ratio <= 1.2


@pytest.mark.parametrize("suite", SEARCH_SUITES)
def test_a_worker_stays_under_2_5_gb(benchmark, pinned_target, suite):
    with Session(pinned_target, jobs=1) as session, sampled_memory() as samples:
        search = Search(session, suite, Report("fuzz", {}))
        cases = search.suite.fuzz_cases(1, search.suite.FIXED_ROUNDS)
        if suite == "config":
            cases = [case for case in cases if case.gpu == EngineCase().gpu]
        benchmark.pedantic(search.run, (cases,), rounds=1)
    peak = max(size for sample in samples for group, size in sample.items() if group)
    benchmark.extra_info.update(peak_bytes=peak)
    print(f"{suite}: {peak / 1e9:.2f} GB at most, over {len(cases)} cases")
    assert peak < 2.5e9
