"""Takes each architecture that a target registers to `serve`, and prints the rates and the time.

python benchmarks/architectures.py [--compare] [--jobs N] [ARCHITECTURE...]
"""

import argparse
import time

from vllm_harness import Session, resolve_target
from vllm_harness.strategies.models.deriving import compared_case, derived_case, obstacle


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--compare", action="store_true", help="with transformers, in place of serving")
    parser.add_argument("names", nargs="*")
    options, began = parser.parse_args(), time.monotonic()
    with Session(resolve_target(options.vllm), jobs=options.jobs) as session:
        catalogue = session.suite("models").catalogue
        items = catalogue.described(options.names or list(catalogue.all))
        items = [
            item for item in items if not options.compare or (item.in_transformers and item.kind == "text")
        ]
        make = compared_case if options.compare else derived_case
        cases = [case for item in items if not obstacle(item) and (case := make(item))]
        results = session.map(lambda at: passes(session, cases[at]), cases)
    passed = {cases[at].model for at, result in results.items() if result}
    for kind in sorted({item.kind for item in items}):
        names = {item.name for item in items if item.kind == kind}
        print(f"{kind}: {len(names & passed)} of {len(names)}")
    print(f"{time.monotonic() - began:.0f} s")


def passes(session, case):
    trial, violations = session.examine("models", case)
    told = violations[0].message if violations else trial.outcome.message
    print(f"{case.model}: {trial.outcome.verdict} {told[:200]}", flush=True)
    return trial.outcome.verdict == "accepted" and not violations


if __name__ == "__main__":
    main()
