"""How many of vLLM's guards the config search fires without the committed corpus of cases that reach them."""

import argparse

from vllm_harness.commands.fuzz import run_fuzz
from vllm_harness.files.known import built_in_list, read_known
from vllm_harness.runner.session import Session
from vllm_harness.strategies.engine import corpus
from vllm_harness.targets.resolve import resolve_target

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=float, default=600)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--jobs", type=int)
options = parser.parse_args()
corpus.guard_cases = lambda base: ()
with Session(resolve_target(None), jobs=options.jobs) as session:
    report = run_fuzz(session, "config", options.seconds, options.seed, read_known(built_in_list()))
for finding in report.new_findings:
    print(finding.id, finding.summary)
print(*report.problems, f"{report.suites['config'].cases:,} cases", *report.suites["config"].lines, sep="\n")
