"""Undoes real fixes to vLLM, one by one, and tallies what the gate makes of each. fixes.py has the rule."""

import argparse
import collections
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fixes import AREAS, pick

from vllm_harness.records.suite_names import SEARCH_SUITES
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.resolve import resolve_target

RESULTS = ("caught", "behaviour changed", "ran unnoticed", "never ran", "no answer")


def harness(*words):
    """The command's JSON report, or else its last words."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        command = [sys.executable, "-m", "vllm_harness.cli", *words, "--json", path]
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
        if path.exists():
            return json.loads(path.read_text())
    return {"exit_status": 2, "findings": [], "problems": done.stderr.splitlines()[-1:]}


def judge(fix, release, options):
    """No golden runs, so none can be the fix's own. Only a change that ran is compared, by `diff`."""
    undone = edited_target(release, {fix.file: fix.undone}).name
    shared = [
        "--base",
        release.name,
        "--only",
        options.only,
        *(["--jobs", options.jobs] if options.jobs else []),
    ]
    budget = ["--budget", options.budget] if options.budget else []
    check = harness("check", "--vllm", undone, "--since", release.name, *budget, *shared)
    if new := [finding for finding in check["findings"] if not finding["known"]]:
        return "caught", new[0]["summary"]
    if check["exit_status"]:
        return "no answer", "; ".join(check["problems"])
    lines, not_run = (sum(len(item[key]) for item in check["changed"]) for key in ("lines", "not_run"))
    cut = sum(item["cases"] for item in check["left_out"] if item["may_reach"])
    detail = f"ran {lines - not_run} of {lines} statements" + (
        f"; the budget left out {cut} cases" if cut else ""
    )
    if lines == not_run and not check["launched"]:
        return "never ran", detail
    diff = harness("diff", release.name, undone, "--budget", options.diff_budget, *shared)
    if diff.get("changes"):
        return "behaviour changed", diff["changes"][0]["summary"]
    return ("no answer", "; ".join(diff["problems"])) if diff["exit_status"] else ("ran unnoticed", detail)


def table(rows):
    counts = collections.Counter((area, row["result"]) for row in rows for area in (row["area"], "all"))
    yield f"| Area | {' | '.join(map(str.capitalize, RESULTS))} |"
    yield "|---" * (len(RESULTS) + 1) + "|"
    for area in (*AREAS, "all"):
        yield f"| {area} | {' | '.join(str(counts[area, result]) for result in RESULTS)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--old", default="0.30.0")
    parser.add_argument("--new", default="0.35.0")
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--skip", type=int, default=0, help="so many fixes, for a fresh sample")
    parser.add_argument(
        "--list", action="store_true", help="show the sample with its patches, and run nothing"
    )
    parser.add_argument("--only", default=",".join(SEARCH_SUITES))
    parser.add_argument("--jobs")
    parser.add_argument("--budget", help="of each `check --since`; by default it has none")
    parser.add_argument("--diff-budget", default="1m")
    parser.add_argument(
        "--log", type=Path, help="a file of results, from which a run that was cut off goes on"
    )
    options = parser.parse_args()
    release = resolve_target(options.new)
    fixes = pick(resolve_target(options.old).package, release.package)
    sample = fixes[options.skip : options.skip + options.count]
    print(f"The rule admits {len(fixes)} fixes: {dict(collections.Counter(fix.area for fix in fixes))}")
    if options.list:
        for number, fix in enumerate(sample, options.skip):
            print(f"\n{number} {fix.area} {fix.name}\n{fix.patch()}")
        return
    logged = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    rows = {row["fix"]: row for row in map(json.loads, logged)}
    if not options.budget:  # so that each fix meets a whole map, and its time is a warm one
        jobs = ["--jobs", options.jobs] if options.jobs else []
        harness("check", "--vllm", release.name, "--since", release.name, "--only", options.only, *jobs)
    for fix in sample:
        if fix.name not in rows:
            began = time.monotonic()
            result, detail = judge(fix, release, options)
            seconds = round(time.monotonic() - began)
            rows[fix.name] = {
                "fix": fix.name,
                "area": fix.area,
                "result": result,
                "detail": detail,
                "seconds": seconds,
            }
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps(rows[fix.name]), file=log)
        print("{result}: {fix}, in {seconds} s ({detail})".format(**rows[fix.name]), flush=True)
    print("", *table([rows[fix.name] for fix in sample]), sep="\n")


if __name__ == "__main__":
    main()
