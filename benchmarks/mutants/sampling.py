"""Makes one-token changes to vLLM's sampling and stopping, and counts those that `try --upto run` catches.

The changes are drawn blindly, so some change nothing, and some are in features that no request uses. Read the
survivors.
"""

import argparse
import ast
import collections
import random

from mutation import COMPARISONS, Mutant, spans_in

from vllm_harness import Session, resolve_target
from vllm_harness.commands.exercising import with_requests
from vllm_harness.strategies import EngineCase
from vllm_harness.targets.overlay import edited_target

CASE = with_requests(EngineCase(model="qwen3", upto="run"))
SAMPLER = ("sampler", "states", "penalties", "logit_bias", "bad_words", "min_p", "logprob", "prompt_logprob")
FILES = (
    *(f"vllm/v1/worker/gpu/sample/{name}.py" for name in SAMPLER),
    *(f"vllm/v1/engine/{name}.py" for name in ("detokenizer", "logprobs", "parallel_sampling")),
    "vllm/v1/worker/gpu/structured_outputs.py",
    "vllm/v1/core/sched/utils.py",
)
OPERATORS = {ast.Add: "-", ast.Sub: "+", ast.And: "or", ast.Or: "and"}
OPPOSITES = {"any": "all", "all": "any", "min": "max", "max": "min"}


def changes(node):
    if isinstance(node, ast.Compare) and (operator := COMPARISONS.get(type(node.ops[0]))):
        yield "comparison", f"({ast.unparse(node.left)}) {operator} ({ast.unparse(node.comparators[0])})"
    elif isinstance(node, ast.BinOp) and (operator := OPERATORS.get(type(node.op))):
        yield "sign", f"({ast.unparse(node.left)}) {operator} ({ast.unparse(node.right)})"
    elif isinstance(node, ast.BoolOp):
        yield "logic", f" {OPERATORS[type(node.op)]} ".join(f"({ast.unparse(part)})" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, int):
        yield "constant", str(not node.value if isinstance(node.value, bool) else node.value + 1)
    elif isinstance(node, ast.Call):
        owner, dot, name = ast.unparse(node.func).rpartition(".")
        if name in OPPOSITES:
            arguments = ", ".join(map(ast.unparse, (*node.args, *node.keywords)))
            yield "opposite", f"{owner}{dot}{OPPOSITES[name]}({arguments})"


def mutants_of(file, source):
    span = spans_in(source)
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    statements = (statement for function in functions for statement in function.body)
    for node in {node for statement in statements for node in ast.walk(statement)}:
        for kind, replacement in changes(node):
            yield Mutant(file, kind, node.lineno, *span(node), replacement)
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield Mutant(file, "skipped call", node.lineno, *span(node), "pass")


def sample(sources, count, seed):
    """As many of each kind as of any other."""
    by_kind = collections.defaultdict(list)
    every = (mutant for file, source in sources.items() for mutant in mutants_of(file, source))
    for mutant in sorted(every, key=lambda mutant: (mutant.kind, mutant.file, mutant.start, mutant.end)):
        by_kind[mutant.kind].append(mutant)
    choose = random.Random(seed)
    return [mutant for kind in by_kind.values() for mutant in choose.sample(kind, count // len(by_kind))]


def result_on(target):
    with Session(target, jobs=1) as session:
        trial, violations = session.examine("config", CASE)
    return violations[0].kind if violations else f"MISSED ({trial.outcome.verdict})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm")
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    target, results = resolve_target(options.vllm), collections.Counter()
    if (plain := result_on(target)) != "MISSED (accepted)":
        raise SystemExit(f"with no change, the result is {plain}")
    sources = {file: (target.package.parent / file).read_text() for file in FILES}
    for mutant in sample(sources, options.count, options.seed):
        source = sources[mutant.file]
        results[result := result_on(edited_target(target, {mutant.file: mutant.apply(source)}))] += 1
        print(f"{result}: {mutant.describe(source)}", flush=True)
    print(dict(results))


if __name__ == "__main__":
    main()
