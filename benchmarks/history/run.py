"""Undoes real fixes to vLLM, and tallies what the gate makes of each. fixes.py has the rule.

No golden runs, so none can be a fix's own. To save time, several fixes may be undone in one tree. A finding
or a change of behaviour then counts for a fix only if it comes again with that fix alone undone.
"""

import argparse
import collections
import json
import pickle
import subprocess
import sys
from pathlib import Path

from fixes import AREAS, pick, without

from vllm_harness.commands.diff.pair import Pair
from vllm_harness.commands.follow.edits import Edits
from vllm_harness.commands.follow.reach import key_of
from vllm_harness.commands.follow.watching import WatchedSession, probe_of
from vllm_harness.files.reports import read_report
from vllm_harness.records.change import Change, changes_of
from vllm_harness.records.changed import coverage_of
from vllm_harness.records.suite_names import SEARCH_SUITES
from vllm_harness.runner.recognising import recognise
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.resolve import resolve_target

RESULTS = ("caught", "behaviour changed", "ran unnoticed", "never ran")
# Each sample's old releases. The first, from one release, leaves only models for the next.
SAMPLES = {"first": ["0.30.0"], "fresh": ["0.30.0", "0.31.0", "0.32.0", "0.33.0", "0.34.0"]}
NEW, SIZE = "0.35.0", 30


def sample(wanted, release):
    used = []
    for name, olds in SAMPLES.items():
        fixes = pick([resolve_target(old).package for old in olds], release.package, used)
        if name == wanted:
            break
        used += [fix.name for fix in fixes[:SIZE]]
    return fixes


def report_of(path, *words):
    """A report that is there already stands, so that a run that was cut off goes on."""
    if not path.exists():
        subprocess.run([sys.executable, "-m", "vllm_harness.cli", *words, "--json", path], cwd=path.parent)
    report = read_report(path)
    for problem in report.problems:
        print(f"{path.name}: {problem.splitlines()[0]}")
    return report


def reports_on(tree, release, options, label):
    shared = ["--base", release.name, *(["--jobs", options.jobs] if options.jobs else [])]
    commands = {
        "check": (["--vllm", tree.name, "--since", release.name], options.check),
        "diff": ([release.name, tree.name], options.diff),
    }
    for command, (sides, parts) in commands.items():
        for suites, _, budget in (part.partition("=") for part in parts):
            limits = ["--only", suites, *(["--budget", budget] if budget else [])]
            path = options.folder / f"{label}.{command}.{suites}.{budget}.json"
            yield report_of(path, command, *sides, *limits, *shared)


def statements_of(fix, edits):
    own = (item for item in edits.statements if item.place.file == fix.file)
    return [item for item in own if f"{item.scope}.".startswith(f"{fix.function}.")]


def suspects(items, fixes, edits):
    """For each fix, the findings and changes whose case runs it, or launches a kernel of its file."""
    found = collections.defaultdict(list)
    with WatchedSession(edits, SuiteOptions(), 1, everywhere=False) as session:
        for item in items:
            outcome = session.examine(item.suite, item.case)[0].outcome
            ran = session.seen[key_of(item.suite, item.case)].lines
            launched = {name.partition(":")[0] for name in outcome.facts.get("launches", ())}
            for fix in fixes:
                if fix.file in launched or ran & set(map(probe_of, statements_of(fix, edits))):
                    found[fix].append(item)
    return found


def repeated(fix, release, items):
    """The findings and changes that come again with only this fix undone."""

    def comes_again(item):
        if isinstance(item, Change):
            return any(found.kind == item.kind for found in pair.compare(item.case).differences)
        return recognise(item.id, item.case, pair.head.judge(item.suite, item.case), release)

    if not items:
        return []
    with Pair(release, edited_target(release, without([fix], release.package)), SuiteOptions(), 1) as pair:
        return list(filter(comes_again, items))


def judge(fixes, release, options, label):
    tree = edited_target(release, without(fixes, release.package))
    edits, reports = Edits(release, tree), list(reports_on(tree, release, options, label))
    findings = [finding for report in reports for finding in report.new_findings]
    changes = [change for report in reports for change in changes_of(report) if change.fails_gate]
    ran = set()
    for coverage in map(coverage_of, reports):
        ran |= {(own.file, line) for own in coverage.changed for line in {*own.lines} - {*own.not_run}}
        ran |= {(item.file, item.line) for item in coverage.launched}
    items = [*findings, *changes]
    suspected = suspects(items, fixes, edits) if len(fixes) > 1 else {fixes[0]: items}
    for fix in fixes:
        lines = [(fix.file, item.line) in ran for item in statements_of(fix, edits)]
        result = "ran unnoticed" if any(lines) else "never ran"
        detail = f"ran {sum(lines)} of {len(lines)} statements"
        if own := (repeated(fix, release, suspected[fix]) if len(fixes) > 1 else items):
            result, detail = "caught" if own[0] in findings else "behaviour changed", own[0].summary
        yield {"fix": fix.name, "area": fix.area, "result": result, "detail": detail}


def table(rows):
    counts = collections.Counter((area, row["result"]) for row in rows for area in (row["area"], "all"))
    yield f"| Area | {' | '.join(map(str.capitalize, RESULTS))} |"
    yield "|---" * (len(RESULTS) + 1) + "|"
    for area in (*AREAS, "all"):
        yield f"| {area} | {' | '.join(str(counts[area, result]) for result in RESULTS)} |"


def numbers(text):
    bounds = (list(map(int, part.split("-"))) for part in text.split(","))
    return [number for pair in bounds for number in range(pair[0], pair[-1] + 1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=lambda text: Path(text).absolute(), help="for the sample and the reports"
    )
    parser.add_argument("--sample", choices=SAMPLES, default="fresh")
    parser.add_argument(
        "--trees",
        nargs="+",
        default=list(map(str, range(SIZE))),
        help="for each tree, the fixes to undo in it, such as 0-1,3-29. Default: 30, each alone",
    )
    parser.add_argument("--list", action="store_true", help="show all the patches, and run nothing")
    everything = ",".join(SEARCH_SUITES)
    parser.add_argument("--check", nargs="*", default=[everything], metavar="SUITES[=BUDGET]")
    parser.add_argument("--diff", nargs="*", default=[f"{everything}=3m"], metavar="SUITES[=BUDGET]")
    parser.add_argument("--jobs")
    options = parser.parse_args()
    options.folder /= options.sample
    options.folder.mkdir(parents=True, exist_ok=True)
    release, stored = resolve_target(NEW), options.folder / "fixes.pickle"
    if not stored.exists():
        stored.write_bytes(pickle.dumps(sample(options.sample, release)))
    fixes, rows = pickle.loads(stored.read_bytes()), []
    print(f"The rule admits {len(fixes)} fixes: {dict(collections.Counter(fix.area for fix in fixes))}")
    if options.list:
        for number, fix in enumerate(fixes):
            print(f"\n{number} {fix.area} {fix.name}\n{fix.patch()}")
        return
    for label in options.trees:
        if not (path := options.folder / f"{label}.results.json").exists():
            chosen = [fixes[number] for number in numbers(label)]
            path.write_text(json.dumps(list(judge(chosen, release, options, label))))
        for row in json.loads(path.read_text()):
            print("{result}: {fix} ({detail})".format(**row), flush=True)
            rows.append(row)
    print("", *table(rows), sep="\n")


if __name__ == "__main__":
    main()
