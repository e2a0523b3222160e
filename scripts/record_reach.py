"""Records which code each fixed case enters on the pinned release, for `check --since` to start from.

Run it after a new release is pinned, which takes about as long as `check`. After fixed cases are added,
`--new` runs only those that have no record.
"""

import sys
import tempfile
from pathlib import Path

from vllm_harness.commands.gate.gate import Gate
from vllm_harness.files.known import built_in_list, read_known
from vllm_harness.records.report import Report
from vllm_harness.records.suite_names import ALL_SUITES
from vllm_harness.reports.progress import Progress
from vllm_harness.reports.terminal import print_lines, report_lines
from vllm_harness.runner.comparing.pair import Pair
from vllm_harness.runner.following import record
from vllm_harness.runner.loop import Budget
from vllm_harness.source.edits import Edits
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.suites.golden.format import read_goldens
from vllm_harness.targets.resolve import resolve_target
from vllm_harness.targets.target import PINNED_RELEASE


def main(folder):
    record._path_for = lambda _target: Path(folder, "record")  # what this machine has recorded stays out
    release = resolve_target(PINNED_RELEASE)
    start = record.Record.of(Edits(release, release).head) if "--new" in sys.argv else record.Record()
    start.plans.clear()  # so that the cases are listed again
    start.save(release)
    report = Report("check", release.to_json())
    with Progress() as progress, Pair(Edits(release, release), SuiteOptions(), checks=True) as pair:
        Gate(pair, report, read_known(built_in_list()), progress, Budget(), {}).run(
            ALL_SUITES, 0, read_goldens()
        )
        print_lines(report_lines(report))
        if report.exit_status == 0:
            record.SHIPPED.write_bytes(pair.watched.reach.record.encode(9))
    return report.exit_status


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(scratch))
