"""Makes a one-token change to each of some model files, and counts those that the `models` suite catches.

The changes are in statements of a `forward` that no condition guards. They share one overlay, so only files
that no other model imports are chosen. Each architecture is then judged as `check` would judge it.
"""

import argparse
import ast
import collections
import random
import sys

from catches import add_catches_option, note_catch
from mutation import Mutant, spans_in

from vllm_harness.runner.session import Session
from vllm_harness.strategies.models.deriving import compared_case, derived_case, obstacle, other_paths
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.resolve import resolve_target

GOAL = 0.85
OPERATORS = {ast.Add: "-", ast.Sub: "+", ast.Mult: "/", ast.Div: "*"}


def mutants_of(file, source):
    span = spans_in(source)
    for function in ast.walk(ast.parse(source)):
        if isinstance(function, ast.FunctionDef) and function.name == "forward":
            for node in (node for statement in unguarded(function.body) for node in ast.walk(statement)):
                for kind, target, replacement in changes(node):
                    yield Mutant(file, kind, target.lineno, *span(target), replacement)


def unguarded(statements):
    for statement in statements:
        if isinstance(statement, ast.For):
            yield from unguarded(statement.body)
        elif isinstance(statement, ast.Assign | ast.AugAssign | ast.Return | ast.Expr):
            yield statement


def changes(node):
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
        yield "misspelling", node, f"self.{node.attr}x"
    elif isinstance(node, ast.BinOp) and (operator := OPERATORS.get(type(node.op))):
        yield "operator", node, f"({ast.unparse(node.left)}) {operator} ({ast.unparse(node.right)})"
    elif isinstance(node, ast.Call) and ast.unparse(node.func).startswith("self."):
        if len(node.args) == 1 and not node.keywords:
            yield "skipped call", node, ast.unparse(node.args[0])
        elif len(node.args) > 1:
            yield "wrong argument", node.args[-1], ast.unparse(node.args[-2])


def sample(catalogue, root, count, seed):
    """A file, then a kind of change, then a place. Whether the suite can serve the model plays no part."""
    imported = {file for item in catalogue.all.values() for file in item.imports}
    by_file = collections.defaultdict(list)
    for item in catalogue.all.values():
        if item.kind == "text" and len(item.files) == 1 and item.files[0] not in imported:
            by_file[item.files[0]].append(item.name)
    choose, chosen = random.Random(seed), []
    for file in choose.sample(sorted(by_file), len(by_file)):
        by_kind = collections.defaultdict(list)
        for mutant in mutants_of(file, (root / file).read_text()):
            by_kind[mutant.kind].append(mutant)
        if by_kind:
            chosen.append((choose.choice(by_kind[choose.choice(sorted(by_kind))]), by_file[file]))
    return chosen[:count]


def first_finding(mutated, names):
    """What the release has too is no evidence."""
    for item in mutated.suite("models").catalogue.described(names):
        cases = () if obstacle(item) else (derived_case(item), compared_case(item), *other_paths(item))
        for case in filter(None, cases):
            violations = mutated.judge("models", case)
            if violations and not mutated.lender().judge("models", case):
                return f"{violations[0].kind} at {case.upto}", case
    return None, None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm")
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    add_catches_option(parser)
    options = parser.parse_args()
    target = resolve_target(options.vllm)
    root, caught = target.package.parent, 0
    with Session(target, jobs=1) as original:
        chosen = sample(original.suite("models").catalogue, root, options.count, options.seed)
    sources = {mutant.file: (root / mutant.file).read_text() for mutant, _ in chosen}
    edits = {mutant.file: mutant.apply(sources[mutant.file]) for mutant, _ in chosen}
    with Session(edited_target(target, edits), jobs=1) as mutated:
        for mutant, names in chosen:
            finding, case = first_finding(mutated, names)
            if finding:
                caught += 1
                note_catch(options.catches, mutant, "models", case)
            print(f"{finding or 'MISSED'}: {mutant.describe(sources[mutant.file])}", flush=True)
    print(f"the suite caught {caught} of {len(chosen)} mutants")
    return 0 if caught >= GOAL * len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
