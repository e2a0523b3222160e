"""Whether `check --since` catches each mutant that the whole `check` does. It must run the same case.

The other scripts here append their catches to the file that `--catches` names. This one reads that file, and
asks the record of an earlier `check --since` which cases it would run on a tree with each mutant.
"""

import argparse
import collections
import dataclasses
import json
import sys
from pathlib import Path

from mutation import Mutant

from vllm_harness.runner.following.reach import Nearness, ReachMap
from vllm_harness.runner.following.record import key_of
from vllm_harness.source.edits import Edits
from vllm_harness.strategies.case import Case
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.resolve import resolve_target


def add_catches_option(parser):
    parser.add_argument("--catches", type=Path, help="append each catch to this file, for catches.py")


def note_catch(path, mutant, suite, case):
    if path:
        with path.open("a") as file:
            print(json.dumps([dataclasses.asdict(mutant), suite, case.to_json()]), file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("catches", type=Path)
    parser.add_argument("--vllm")
    options = parser.parse_args()
    base, results = resolve_target(options.vllm), collections.defaultdict(list)
    for fields, suite, case in map(json.loads, options.catches.read_text().splitlines()):
        mutant = Mutant(**fields)
        source = (base.package.parent / mutant.file).read_text()
        reach = ReachMap(Edits(base, edited_target(base, {mutant.file: mutant.apply(source)})), is_plain=True)
        if not reach.record.plans.get(suite):
            return f"nothing is recorded of {suite}; run: vllm-harness check --since {base.name}"
        runs = reach.nearness(key_of(suite, Case.from_json(case))) <= Nearness.MAY_REACH
        left_out = [
            reach.nearness(key) > Nearness.MAY_REACH for keys in reach.record.plans.values() for key in keys
        ]
        results[suite].append((runs, sum(left_out) / len(left_out)))
        print(f"{'runs' if runs else 'LEFT OUT'}: {mutant.describe(source)}", flush=True)
    for suite, rows in results.items():
        kept, shares = zip(*rows, strict=True)
        mean = sum(shares) / len(shares)
        print(
            f"{suite}: {sum(kept)} of {len(kept)} catches stay, with {mean:.0%} of all fixed cases left out"
        )
    return 0 if all(runs for rows in results.values() for runs, _ in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
