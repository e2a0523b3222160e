"""Takes consecutive commits of a clone of vLLM, each against its parent.

    python benchmarks/gate/real_commits.py history CLONE [--count 1000]
    python benchmarks/gate/real_commits.py gate CLONE FOLDER [--count 20] [-- OPTIONS OF CHECK]

`history` prints each commit that undoes a fix. `gate` runs the whole gate on those that touch `vllm/`.
"""

import argparse
import collections
import statistics
import subprocess
import sys
import time
from pathlib import Path

from vllm_harness.records.events import ignore
from vllm_harness.records.report import Report
from vllm_harness.source.checkout import Checkout
from vllm_harness.source.history import History
from vllm_harness.suites.history import judging
from vllm_harness.targets.git import git, resolve_commit


def commits(options, *paths):
    listed = git(options.clone, "rev-list", "--first-parent", f"-{options.count}", options.last, "--", *paths)
    return listed.decode().split()[::-1]


def reading_once(options):
    """Return a History that answers from one reading of the log, which must be a single line of commits."""
    tip = resolve_commit(options.clone, options.last)
    every = list(History(options.clone, tip)._log("--first-parent", tips=[tip]))
    age, by_path = {commit.id: at for at, commit in enumerate(every)}, collections.defaultdict(list)
    for commit in every:
        for edit in commit.edits:
            by_path[edit.path].append(age[commit.id])
    patches = {}

    class ReadOnce(History):
        def _log(self, *flags, tips, paths=()):
            if "--no-walk" in flags:
                return [every[age[name]] for name in tips]
            newest = min(map(age.get, tips))
            return [
                every[at] for at in sorted({at for path in paths for at in by_path[path] if at >= newest})
            ]

        def patches(self, edits):
            patches.update(super().patches(pair for pair in edits if pair[1][1:] not in patches))
            return patches

    return ReadOnce


def history(options):
    judging.History, failed, noted = reading_once(options), 0, 0
    for commit in commits(options):
        report = Report("check", {})
        sides = (
            Checkout(options.clone, resolve_commit(options.clone, name)) for name in (f"{commit}^", commit)
        )
        assert not judging.check_history(*sides, report, ignore)
        failed, noted = failed + bool(report.findings), noted + bool(report.remarks)
        for text in (*(f"FAILS: {finding.summary}" for finding in report.findings), *report.remarks):
            print(commit[:10], text, flush=True)
    print(f"Of {options.count} commits, {failed} fail, and {noted} get a note")


def gate(options, more):
    options.folder.mkdir(exist_ok=True)
    seconds = []
    for commit in commits(options, "vllm"):
        sides = ["--vllm", f"{options.clone}@{commit}", "--since", f"{options.clone}@{commit}^"]
        command = [sys.executable, "-P", "-m", "vllm_harness.cli", "check", *sides, *more]
        began, log = time.monotonic(), options.folder / f"{commit[:10]}.log"
        if not (result := log.with_suffix(".result")).exists():  # an interrupted run goes on from there
            limited = ["timeout", "--foreground", str(options.seconds), *command]
            with (
                log.open("w", buffering=1) as file,
                subprocess.Popen(limited, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run,
            ):
                file.writelines(f"{time.monotonic() - began:4.0f} {line}" for line in run.stdout)
            status = run.returncode
            result.write_text(f"{status} {time.monotonic() - began:.0f}")
        status, took = map(int, result.read_text().split())
        seconds.append(took)
        print(commit[:10], status, f"{took} s", log.read_text().splitlines()[-1], flush=True)
    print(f"The median is {statistics.median(seconds):.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["history", "gate"])
    parser.add_argument("clone", type=lambda text: Path(text).absolute())
    parser.add_argument("folder", type=Path, nargs="?", default=Path("commits"))
    parser.add_argument("--count", type=int)
    parser.add_argument("--seconds", type=int, default=1800, help="after which a commit has no verdict")
    parser.add_argument("--last", default="HEAD")
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    given = parser.parse_args(own)
    given.count = given.count or {"history": 1000, "gate": 20}[given.what]
    history(given) if given.what == "history" else gate(given, sys.argv[len(own) + 2 :])
