"""Plants a fault in the function of each known config finding, and checks that it is not excused as known.

Each fault is met by the known finding's own case, and is of the same exception class where there is one.
An argument, such as H100, keeps to the findings of that GPU.
"""

import ast
import re
import sys
import tempfile
from pathlib import Path

from switches import Switches

from vllm_harness.files.known import built_in_list, read_known
from vllm_harness.runner.matching import Matcher
from vllm_harness.runner.session import Session
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.resolve import resolve_target

EVERY_CASE = "vllm/engine/arg_utils.py:EngineArgs.create_engine_config"  # for a finding that has no function
FAULTS = {
    "AssertionError": "assert not __name__",
    "AttributeError": "__name__.planted",
    "IndexError": "__name__[999]",
    "TypeError": "__name__ + 1",
    "ZeroDivisionError": "len(__name__) // 0",
    "KeyError": "{}[__name__]",
}


def functions_in(node, prefix=""):
    for child in ast.iter_child_nodes(node):
        is_named = isinstance(child, ast.FunctionDef | ast.ClassDef)
        if isinstance(child, ast.FunctionDef):
            yield prefix + child.name, child
        yield from functions_in(child, f"{prefix}{child.name}." if is_named else prefix)


def first_statement(source, name):
    """A kernel runs no Python, so its fault goes into a function that launches it."""
    functions = dict(functions_in(ast.parse(source)))
    function = functions.get(name.replace(".<locals>", ""))
    if function and "jit" in "".join(map(ast.unparse, function.decorator_list)):
        function = next((item for item in functions.values() if f"{name}[" in ast.unparse(item)), None)
    return function and function.body[bool(ast.get_docstring(function))]


def site_of(session, entry, known):
    """The file, the statement before which the fault goes, and the fault."""
    replayed = Matcher(session, "config", known).replay(entry)
    if not replayed.own:
        raise SystemExit(f"{entry.id} does not reproduce")
    fault = FAULTS.get(replayed.outcome.error and replayed.outcome.error.exception, FAULTS["KeyError"])
    for where in (replayed.own.where, EVERY_CASE):
        file, _, name = where.partition(":")
        path = session.target.package.parent / file
        if path.is_file() and (statement := first_statement(path.read_text(), name)):
            return file, statement, fault
    raise SystemExit(f"{EVERY_CASE} is gone")


def main(pattern=""):
    target, known = resolve_target(None), read_known(built_in_list()).finding
    entries = [entry for entry in known if entry.suite == "config" and re.search(pattern, entry.case.gpu)]
    failures = 0
    with Session(target, jobs=1) as session:
        sites = {entry.id: site_of(session, entry, known) for entry in entries}
    with tempfile.TemporaryDirectory() as folder:
        switches, texts = Switches(Path(folder)), {}
        for name, (file, statement, fault) in sorted(sites.items(), key=lambda item: -item[1][1].lineno):
            lines = texts.setdefault(
                file, (target.package.parent / file).read_text().splitlines(keepends=True)
            )
            indent = " " * statement.col_offset
            lines.insert(
                statement.lineno - 1, f"{indent}if {switches.condition(name)}:\n{indent}    {fault}\n"
            )
        planted = edited_target(target, {file: "".join(lines) for file, lines in texts.items()})
        with Session(planted, jobs=1) as session:
            for entry in entries:
                with switches.on(entry.id):
                    trial, violations = session.examine("config", entry.case)
                    matcher = Matcher(session, "config", known)
                    is_new = any(not matcher.excuse(entry.case, item) for item in violations)
                failures += not is_new
                print(
                    f"{'new' if is_new else f'NOT NEW ({trial.outcome.message})'}: beside {entry.id}",
                    flush=True,
                )
    print(f"{len(entries) - failures} of {len(entries)} planted faults were reported as new")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
