"""Makes one-token changes that raise, on lines that a default H100 runs, and counts those that are found.

The lines are those that `dense` runs on the software GPU. So this measures whether an error there becomes a
finding, and not whether hardware would run other lines.
"""

import argparse
import ast
import random
import sys
import tempfile
from pathlib import Path

from catches import add_catches_option, note_catch
from mutation import Mutant, spans_in
from switches import Switches

from vllm_harness.files.known import built_in_list, read_known
from vllm_harness.runner.matching import Matcher
from vllm_harness.runner.session import Session
from vllm_harness.strategies import EngineCase
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.resolve import resolve_target

GOAL = 0.95
CASE = EngineCase(upto="serve")
FOLDERS = ("v1/worker/", "v1/sample/", "v1/attention/", "model_executor/layers/")
TRACER = """
import functools, os, sys

@functools.cache
def note(file, line):
    with open({log!r}, "a") as log:
        print("vllm/" + file.rpartition("/vllm/")[2], line, file=log)

def trace(frame, event, _):
    file = frame.f_code.co_filename
    if file.rpartition("/vllm/")[2].startswith({folders!r}):
        note(file, frame.f_lineno)
        return trace

os.register_at_fork(after_in_child=lambda: sys.settrace(trace))
"""
# What they hold may be left unevaluated though their line runs.
LAZY = (
    ast.IfExp,
    ast.BoolOp,
    ast.Lambda,
    ast.ListComp,
    ast.SetComp,
    ast.DictComp,
    ast.GeneratorExp,
    ast.JoinedStr,
)


def lines_run(target, folder):
    tracer = TRACER.format(log=str(folder / "lines"), folders=FOLDERS)
    text = f"{(target.package / '__init__.py').read_text()}\nexec({tracer!r}, {{}})\n"
    with Session(edited_target(target, {"vllm/__init__.py": text}), jobs=1) as session:
        outcome = session.run(CASE)
    if outcome.verdict != "accepted":
        raise SystemExit(f"the plain case is {outcome.verdict}: {outcome.message}")
    pairs = map(str.split, (folder / "lines").read_text().splitlines())
    return {(file, int(line)) for file, line in pairs}


def evaluated(node):
    if not isinstance(node, LAZY):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from evaluated(child)


def changes(node):
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        yield "attribute", f"({ast.unparse(node.value)}).{node.attr}x"
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id != "super":
        yield "name", f"{node.id}x"
    elif isinstance(node, ast.Call) and node.keywords and (keyword := node.keywords[0].arg):
        yield "keyword", ast.unparse(node).replace(f"{keyword}=", f"{keyword}x=", 1)


def mutants_of(file, source, ran):
    span = spans_in(source)
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    for statement in {node for function in functions for node in ast.walk(function)}:
        if isinstance(statement, ast.Assign | ast.AugAssign | ast.Return | ast.Expr) and statement.value:
            for node in evaluated(statement.value):
                for kind, replacement in changes(node):
                    if (file, node.lineno) in ran:
                        yield Mutant(file, kind, node.lineno, *span(node), replacement)


def sample(sources, ran, count, seed):
    """Drawn evenly from all, leaving out any that overlaps one drawn before."""
    every = [mutant for file, source in sources.items() for mutant in mutants_of(file, source, ran)]
    every.sort(key=lambda mutant: (mutant.file, mutant.start, mutant.end))
    chosen = []
    for mutant in random.Random(seed).sample(every, len(every)):
        apart = (
            mutant.file != other.file or mutant.end <= other.start or other.end <= mutant.start
            for other in chosen
        )
        if len(chosen) < count and all(apart):
            chosen.append(mutant)
    return chosen


def with_all(sources, mutants, switches):
    edits = {}
    for number, mutant in sorted(enumerate(mutants), key=lambda pair: -pair[1].start):
        text = edits.get(mutant.file, sources[mutant.file]).encode()
        original = text[mutant.start : mutant.end].decode()
        both = f"({mutant.replacement} if {switches.condition(number)} else {original})"
        edits[mutant.file] = (text[: mutant.start] + both.encode() + text[mutant.end :]).decode()
    return edits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    add_catches_option(parser)
    options = parser.parse_args()
    target, known, caught = resolve_target(options.vllm), read_known(built_in_list()).finding, 0
    with tempfile.TemporaryDirectory() as folder:
        ran, switches = lines_run(target, Path(folder)), Switches(Path(folder))
        sources = {
            file: (target.package.parent / file).read_text() for file in sorted({file for file, _ in ran})
        }
        mutants = sample(sources, ran, options.count, options.seed)
        with Session(edited_target(target, with_all(sources, mutants, switches)), jobs=1) as mutated:
            if mutated.judge("config", CASE):
                raise SystemExit("the overlay fails with no change switched on")
            for number, mutant in enumerate(mutants):
                with switches.on(number):
                    trial, violations = mutated.examine("config", CASE)
                    matcher = Matcher(mutated, "config", known)
                    new = [item.kind for item in violations if not matcher.excuse(CASE, item)]
                if new:
                    caught += 1
                    note_catch(options.catches, mutant, "config", CASE)
                result = new[0] if new else f"MISSED ({trial.outcome.verdict}: {trial.outcome.message})"
                print(f"{result}: {mutant.describe(sources[mutant.file])}", flush=True)
    print(f"{caught} of {len(mutants)} became a finding; {len(ran)} lines of {len(sources)} files ran")
    return 0 if caught >= GOAL * len(mutants) else 1


if __name__ == "__main__":
    sys.exit(main())
