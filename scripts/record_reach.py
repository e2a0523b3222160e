"""Records which code each fixed case enters on the pinned release, for `check --since` to start from.

Run it after a new release is pinned, or after the fixed cases change. It takes about as long as `check`.
"""

import sys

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


def main():
    release = resolve_target(PINNED_RELEASE)
    record.Record().save(release)  # so that every case runs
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
    sys.exit(main())
