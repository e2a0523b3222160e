"""Extends strategies/engine/guards.jsonl: steers at the pinned release's guards for a while, with no oracles.

Usage: python scripts/make_guard_corpus.py [SECONDS]
"""

import json
import random
import sys
import time
from pathlib import Path

from vllm_harness.records.trial import Trial
from vllm_harness.runner.session import Session
from vllm_harness.runner.shrinking import shrink
from vllm_harness.strategies.engine import corpus as engine_corpus
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.suites.config.tally import fired_sites
from vllm_harness.targets.resolve import resolve_target
from vllm_harness.targets.target import PINNED_RELEASE

CORPUS = Path(__file__).parents[1] / "strategies" / "engine/guards.jsonl"


def main(seconds):
    with Session(resolve_target(PINNED_RELEASE)) as session:
        suite = session.suite("config")

        def run_all(cases):
            for index, outcome in session.map(lambda index: session.run(cases[index]), cases).items():
                suite.observe(Trial(cases[index], outcome, session.run))

        base = EngineCase(upto="config")
        stored = list(engine_corpus.guard_cases(base))
        fixed = [case for case in suite.first_configs() if case.via == "flags" and case not in stored]
        run_all(fixed)
        reached_anyway = set(suite.steering.reached)
        run_all(stored)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            run_all(suite.steering.cases(base, random.Random(), 1000))
            print(suite.notes()["status"], flush=True)
        guards = {(guard.file, guard.line) for guard in suite.space.guards} - reached_anyway
        lines = set()
        for site, case in suite.steering.reached.items():
            if site in guards:
                small = shrink(case, lambda other, site=site: site in fired_sites(session.run(other)), 30)
                lines.add(json.dumps(small.to_json()) + "\n")
        CORPUS.write_text("".join(sorted(lines)))
        for guard in suite.notes()["guards"]:
            if not guard["fired"]:
                print(f"never fired: {guard['file']}:{guard['line']}: {guard['message'][:60]!r}")


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 300)
