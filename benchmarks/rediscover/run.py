"""Runs `fuzz` with no golden and no known list on targets that have a bug, and times its first sighting."""

import argparse
import importlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from vllm_harness.records.suite_names import SEARCH_SUITES
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.resolve import resolve_target

ROOT = Path(__file__).parents[2]


def harness(arguments, report):
    command = [sys.executable, "-P", "-m", "vllm_harness.cli", *arguments, "--json", report]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if not report.exists():
        raise SystemExit(result.stderr)
    return json.loads(report.read_text())


def target_arguments(bug, name):
    target, texts = resolve_target(name), {}
    for file, find, replace in bug.edits:
        text = texts.get(file) or (target.package.parent / file).read_text()
        if text.count(find) != 1:
            raise SystemExit(f"{bug.name}: {file} of {name} does not hold {find!r} exactly once")
        texts[file] = text.replace(find, replace)
    return (edited_target(target, texts) if texts else target).arguments()


def verdict_on_good(bug, finding, folder):
    """The bug must be gone from the good release; other defects that the case meets there are named."""
    saved = folder / "finding.json"
    saved.write_text(json.dumps({"format": 1, "findings": [finding]}))
    replay = harness(["replay", saved, *target_arguments(bug, bug.good), "--trust"], folder / "replay.json")
    if replay["exit_status"] == 0:
        return True, f"clean on {bug.good}"
    return (
        False,
        f"NOT clean on {bug.good}: {[item['summary'] for item in replay['findings']] or replay['problems']}",
    )


def hunt(bug, seed, options, folder):
    target = target_arguments(bug, bug.bad)  # installing a release is not part of the time
    arguments = ["fuzz", bug.suite, *target, "--known", "none", "--budget", options.budget]
    arguments += ["--seed", str(seed), "--stop-at", bug.pattern, *bug.arguments]
    began = time.monotonic()
    report = harness(arguments + (["--jobs", options.jobs] if options.jobs else []), folder / "fuzz.json")
    cost = f"{time.monotonic() - began:.0f} s, {report['counts']['cases']} cases"
    for finding in report["findings"]:
        if re.search(bug.pattern, f"{finding['id']} {finding['where']} {finding['summary']}"):
            clean, words = verdict_on_good(bug, finding, folder) if bug.good else (True, "")
            return clean, f"found in {cost}; {words}\n    {finding['summary']}"
    return False, f"MISSED after {cost}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="suites or bugs; default: all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--budget", default="5m")
    parser.add_argument("--jobs")
    options = parser.parse_args()
    suites = [name for name in SEARCH_SUITES if Path(__file__).with_name(f"{name}.py").exists()]
    bugs = [bug for name in suites for bug in importlib.import_module(name).BUGS]
    chosen = [bug for bug in bugs if not options.names or {bug.name, bug.suite} & set(options.names)]
    if not chosen:
        parser.error(f"no such bug; there are: {', '.join(bug.name for bug in bugs)}")
    results = []
    for bug in chosen:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                passed, words = hunt(bug, seed, options, Path(folder))
            results.append(passed)
            print(f"{bug.suite} {bug.name} on {bug.bad}, seed {seed}: {words}", flush=True)
    print(f"{sum(results)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
