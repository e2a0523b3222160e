"""Makes one-token changes to the lines of vllm/v1/core that `check` runs, and counts those it catches."""

import argparse
import ast
import collections
import json
import random
import sys
import tempfile
from pathlib import Path

from catches import add_catches_option, note_catch
from mutation import COMPARISONS, Mutant, spans_in

from vllm_harness.files.known import KnownList, built_in_list, read_known
from vllm_harness.records.report import Report
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.runner.search import Search
from vllm_harness.runner.session import Session
from vllm_harness.strategies.scheduler.corpus import seeded_traces
from vllm_harness.targets.resolve import resolve_target

GOAL = 0.85
HANG_SECONDS = 3  # a trace takes a hundredth of that
OPERATORS = {ast.Add: "-", ast.Sub: "+"}
OPPOSITES = {"min": "max", "max": "min", "any": "all", "all": "any"}


def changes(node):
    """Each is a kind, the node to replace, and what with."""
    text = ast.unparse
    match node:
        case ast.Compare(ops=[operator], comparators=[right]) if type(operator) in COMPARISONS:
            yield "comparison", node, f"(({text(node.left)}) {COMPARISONS[type(operator)]} ({text(right)}))"
        case ast.BinOp(op=ast.Add() | ast.Sub()):
            yield "sign", node, f"(({text(node.left)}) {OPERATORS[type(node.op)]} ({text(node.right)}))"
        case ast.AugAssign(op=ast.Add() | ast.Sub()):
            yield "sign", node, f"{text(node.target)} {OPERATORS[type(node.op)]}= {text(node.value)}"
        case ast.BoolOp():
            other = ast.Or() if isinstance(node.op, ast.And) else ast.And()
            yield "logic", node, f"({text(ast.BoolOp(other, node.values))})"
        case ast.UnaryOp(op=ast.Not()):
            yield "logic", node, f"({text(node.operand)})"
        case ast.Constant(value=bool()):
            yield "logic", node, str(not node.value)
        case ast.Constant(value=int()):
            yield "off by one", node, str(0 if node.value == 1 else node.value + 1)
        case ast.Call(func=ast.Name(id=name)) if name in OPPOSITES:
            yield "opposite", node.func, OPPOSITES[name]


def mutants_of(file, source, lines):
    """With each, the line of its statement. Asserts and messages decide nothing."""
    span = spans_in(source)

    def visit(node, statement):
        statement = node.lineno if isinstance(node, ast.stmt) else statement
        is_log = isinstance(node, ast.Call) and ast.unparse(node.func).startswith("logger.")
        if is_log or isinstance(node, ast.Assert | ast.Raise | ast.JoinedStr):
            return
        for kind, old, new in changes(node) if lines >> statement & 1 else ():
            padding = "\n" * (old.end_lineno - old.lineno)  # so that the lines after it stay where they are
            padded = new[:-1] + padding + ")" if new.startswith("(") else new + padding
            yield Mutant(file, kind, old.lineno, *span(old), padded), statement
        for child in ast.iter_child_nodes(node):
            yield from visit(child, statement)

    return visit(ast.parse(source), 0)


class Bench:
    def __init__(self, session, folder, further):
        self.session, self.file = session, folder / "mutant.json"
        self.known = KnownList(
            tuple(item for item in read_known(built_in_list()).finding if item.suite == "scheduler")
        )
        suite = session.suite("scheduler")
        corpus = suite.check_cases()
        (folder / "engines.json").write_text(
            json.dumps([case.replace(steps=()).to_json() for case in corpus])
        )
        setup = (*suite.worker(corpus[0]).setup, ("folder", str(folder)))
        spec = WorkerSpec(
            "mutated_scheduler:MutatedScheduler", setup, (("PYTHONPATH", str(Path(__file__).parent)),)
        )
        suite.worker, suite.SHRINK_STEPS = lambda case: spec, 0
        self.corpus, self.further = self.sound(corpus), self.sound(seeded_traces(1, further))
        suite.timeout = lambda case: HANG_SECONDS

    def sound(self, cases):
        """Those that pass unmutated, each with the lines that it runs."""
        examined = (self.session.examine("scheduler", case) for case in cases)
        return [
            (
                trial.case,
                {file: int(lines["run"], 16) for file, lines in trial.outcome.facts["lines"].items()},
            )
            for trial, violations in examined
            if trial.outcome.verdict == "accepted" and not violations
        ]

    def judge(self, mutant, statement, source, catches):
        """Only the traces that run the statement are tried, which can only miss more."""
        self.file.write_text(json.dumps([mutant.file, mutant.apply(source)]))
        corpus, further = (
            [case for case, lines in cases if lines[mutant.file] >> statement & 1]
            for cases in (self.corpus, self.further)
        )
        self.session.run(corpus[0], fresh=True)
        if found := self.first_new_finding(corpus):
            note_catch(catches, mutant, "scheduler", found[1])
            return "caught", found[0].summary.partition(":")[0]
        for case in further:
            if self.session.judge("scheduler", case):
                return "MISSED", case.describe()
        return "no breach seen", f"in {len(corpus) + len(further)} traces"

    def first_new_finding(self, cases):
        """As `check` would report it, known list and all."""
        report = Report("check", self.session.target.to_json())
        search = Search(self.session, "scheduler", report, known=self.known)
        for case in cases:
            search.triage.process(search.run([case]))
            if report.new_findings:
                return report.new_findings[0], case
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm")
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--search", type=int, default=200, help="further engines for a mutant that survives")
    add_catches_option(parser)
    options = parser.parse_args()
    target, results = resolve_target(options.vllm), collections.Counter()
    with Session(target, jobs=1) as session, tempfile.TemporaryDirectory() as folder:
        bench, run = Bench(session, Path(folder), options.search), collections.defaultdict(int)
        for _, lines in bench.corpus:
            for file, bits in lines.items():
                run[file] |= bits
        sources = {file: (target.package.parent / file).read_text() for file in sorted(run)}
        every = [item for file, source in sources.items() for item in mutants_of(file, source, run[file])]
        print(f"{options.count} of {len(every)} mutants", flush=True)
        random.Random(options.seed).shuffle(every)
        for mutant, statement in every[: options.count]:
            verdict, detail = bench.judge(mutant, statement, sources[mutant.file], options.catches)
            results[verdict] += 1
            print(
                " ".join(f"{verdict}: {mutant.describe(sources[mutant.file])} ({detail})".split()), flush=True
            )
    caught, breaking = results["caught"], results["caught"] + results["MISSED"]
    print(
        f"check caught {caught} of the {breaking} mutants seen to break a promise, out of {results.total()}"
    )
    return 0 if caught >= GOAL * breaking else 1


if __name__ == "__main__":
    sys.exit(main())
