"""A golden as a short pytest file that needs only vLLM, in the style of vLLM's own tests."""

from __future__ import annotations

import ast
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources

from vllm_harness.commands.golden.python_text import Code, call, comment, statement
from vllm_harness.errors import HarnessError
from vllm_harness.reports.bug_report import reproducer
from vllm_harness.reports.serve_script import Invocation, invocation, what_it_lacks
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.strategies.gpus import DEFAULT_GPU, GPUS
from vllm_harness.suites.golden.format import Check, Expectation, Golden

_HEADER = """# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project"""
_NEEDS_CUDA = 'pytestmark = pytest.mark.skipif(not current_platform.is_cuda(), reason="needs CUDA")'
_MODULES = ("contextlib", "enum", "functools", "json", "subprocess", "sys", "pytest", "torch")
_NAMES = {
    "Path": "pathlib",
    "SamplingParams": "vllm",
    "EngineArgs": "vllm.engine.arg_utils",
    "current_platform": "vllm.platforms",
    "FlexibleArgumentParser": "vllm.utils.argparse_utils",
    "LLMEngine": "vllm.v1.engine.llm_engine",
}
_BACKENDS = ("backend", "draft_backend")
_STAND_INS = ("load-format", "skip-tokenizer-init")
_IDENTITY = ("architectures", "model_type")


@dataclass(frozen=True)
class Export:
    text: str
    left_out: tuple[str, ...]  # what only the harness can check


class _NotExportable(Exception):
    pass


def export_golden(golden: Golden, *, is_bare: bool = False, error: str = "") -> Export:
    """With `is_bare`, a model that is never built keeps only the keys of its config that the case sets.

    `error` is the class of a refusal, if that is known.
    """
    tests: dict[str, list[str]] = {}
    left_out = []
    for check in golden.check:
        title = golden.name if len(golden.check) == 1 else check.title
        name = "test_" + "_".join(re.findall("[a-z0-9]+", title.lower()))[:50].rstrip("_")
        name += f"_{len(tests) + 1}" if name in tests else ""
        try:
            tests[name] = _test(name, check, is_bare, error)
        except _NotExportable as need:
            left_out.append(f"{check.title}: the whole check, which needs {need}")
            continue
        if isinstance(check.case, EngineCase) and (parts := _unchecked(check.expect, check.case)):
            left_out.append(f"{check.title}: {', '.join(parts)}")
    if not tests:
        raise HarnessError(f"no check of {golden.name} can stand alone: {'; '.join(left_out)}")
    return Export(_module(["\n".join(lines) for lines in tests.values()]), tuple(left_out))


def _module(tests: list[str]) -> str:
    """Add the helpers and the imports that the tests use, and no others."""
    helpers = (resources.files(__package__) / "exported_helpers.txt").read_text().strip().split("\n\n\n")
    called = _names_in("\n".join(tests))
    parts = [_NEEDS_CUDA, *(text for text in helpers if re.findall(r"def (\w+)", text)[0] in called), *tests]
    used = _names_in(body := "\n\n\n".join(parts))
    lines = [(name, f"import {name}") for name in _MODULES if name in used]
    lines += [(module, f"from {module} import {name}") for name, module in _NAMES.items() if name in used]
    groups: list[list[str]] = [[], [], []]
    for module, line in lines:
        groups[0 if module in sys.stdlib_module_names else 1 + module.startswith("vllm")].append(line)
    return "\n\n".join([_HEADER, *("\n".join(group) for group in groups if group), body]) + "\n"


def _names_in(text: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}


def _test(name: str, check: Check, is_bare: bool, error: str) -> list[str]:
    if not isinstance(case := check.case, EngineCase):
        steps = reproducer(case)
        if steps.language != "python" or not check.expect.clean:
            raise _NotExportable("the harness's oracles")
        script = statement("lines = ", steps.script.splitlines())
        return [
            f"def {name}():",
            *script,
            '    subprocess.run([sys.executable, "-c", "\\n".join(lines)], check=True)',
        ]
    if lacking := what_it_lacks(case):
        raise _NotExportable(lacking[0])
    if check.expect.verdict not in ("accepted", "refused"):
        raise _NotExportable("the harness's oracles")
    conditions = [f"has {feature}" for feature in check.needs] + [f"is older than {check.until}"] * bool(
        check.until
    )
    lines = comment(f"This holds only while vLLM {' and '.join(conditions)}.") if conditions else []
    given = _bare(invocation(case), case) if is_bare and case.upto == "config" else invocation(case)
    setup, words = _setup(given, case)
    config = call("make_config", *words)
    is_refused = check.expect.verdict == "refused"
    lines += [
        *setup,
        *(_refusal(check.expect, case, config, error) if is_refused else _acceptance(check, case, config)),
    ]
    fixtures = ["tmp_path", *["monkeypatch"] * any("    monkeypatch." in line for line in setup)]
    return [f"def {name}({', '.join(fixtures)}):", *lines]


def _bare(given: Invocation, case: EngineCase) -> Invocation:
    """transformers has a default for every other key."""
    files = dict(given.files)
    for folder, profile in (("target", case.model), ("draft", case.draft)):
        if isinstance(config := files.get(path := f"{folder}/config.json"), dict) and profile in PROFILES:
            usual = PROFILES[profile]
            files[path] = {
                key: item for key, item in config.items() if key in _IDENTITY or usual.get(key) != item
            }
    options = {
        name: item for name, item in given.options.items() if name in case.options or name not in _STAND_INS
    }
    return Invocation(files, given.model, options, given.arguments, given.env)


def _setup(given: Invocation, case: EngineCase) -> tuple[list[str], list[object]]:
    """Return the lines that write the files, and the words of the command."""
    variables = given.env | ({} if case.upto == "config" else {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    lines = [line for item in variables.items() for line in statement("", call("monkeypatch.setenv", *item))]
    if list(given.files) == ["target/config.json"]:
        lines += statement("hf_config = ", given.files["target/config.json"])
        lines.append('    (tmp_path / "config.json").write_text(json.dumps(hf_config))')
        return lines, ["--model", Code("str(tmp_path)"), *given.words()[1:]]
    lines.append("    monkeypatch.chdir(tmp_path)")
    lines += [line for item in given.files.items() for line in statement("", call("write", *item))]
    return lines, ["--model", *given.words()]


def _started(case: EngineCase) -> str:
    """Only a case that names its GPU is about that GPU."""
    return f"started(config{f', capability={GPUS[case.gpu].sm}' * (case.gpu != DEFAULT_GPU)})"


def _refusal(expect: Expectation, case: EngineCase, config: Code, error: str) -> list[str]:
    kind = Code(error if error in ("ValueError", "RuntimeError", "NotImplementedError") else "Exception")
    raises = call("pytest.raises", kind, match=_pattern(expect))
    if case.upto == "config" or expect.stage == "config":
        return [*statement("with ", raises, ":"), *statement("", config, depth=2)]
    before = statement("config = ", config, depth=1 + (expect.stage is None))
    lines = [*statement("with ", raises, ":"), f"        {_started(case)}.__enter__()"]
    return [*lines[:-1], *before, lines[-1]] if expect.stage is None else [*before, *lines]


def _pattern(expect: Expectation) -> str:
    def either(words: str) -> str:
        return "|".join(re.sub(r"\\([ -])", r"\1", re.escape(choice)) for choice in words.split("|"))

    if len(expect.message) == 1 and not expect.message_lacks:
        return f"(?i){either(expect.message[0])}"
    wanted = (f"(?=.*({either(words)}))" for words in expect.message)
    return "".join(["(?is)^", *wanted, *(f"(?!.*({either(words)}))" for words in expect.message_lacks)])


def _acceptance(check: Check, case: EngineCase, config: Code) -> list[str]:
    refusal = next((other for other in check.or_expect if other.verdict == "refused"), None)
    depth = 1 + bool(refusal)
    # Starting the engine may change the config, so its values are checked first.
    body = list(_value_checks(check.expect, depth))
    if case.upto != "config":
        serves = ["answer(engine)"] * (case.upto != "build" and case.options.get("runner") != "pooling")
        inner = [*_engine_checks(check.expect, case), *serves] or ["assert engine.get_supported_tasks()"]
        lines = [
            f"with {_started(case)}{' as engine' * ('engine' in str(inner))}:",
            *(f"    {line}" for line in inner),
        ]
        body += [textwrap.indent(line, "    " * depth) for line in lines]
    body = [*statement("config = " if body else "", config, depth=depth), *body]
    if refusal is None:
        return body
    raises = statement("with ", call("pytest.raises", Code("type(error)"), match=_pattern(refusal)), ":", 2)
    return [
        "    try:",
        *body,
        "    except (ValueError, RuntimeError) as error:",
        *raises,
        "            raise",
    ]


def _value_checks(expect: Expectation, depth: int) -> Iterator[str]:
    values = dict(expect.facts.get("settings", {}))
    values |= {"compilation_config.cudagraph_mode": mode} if (mode := expect.chosen.get("graph_mode")) else {}
    for name, value in values.items():
        yield from statement("value = ", call("setting", Code("config"), name), depth=depth)
        yield from statement(
            f"assert value {'is' if value is None or isinstance(value, bool) else '=='} ", value, depth=depth
        )
    if runner := expect.chosen.get("runner"):
        yield (
            "    " * depth + f'assert {"not " * (runner == "V1")}getattr(config, "use_v2_model_runner", True)'
        )


def _engine_checks(expect: Expectation, case: EngineCase) -> list[str]:
    """With several GPUs, the model is in other processes."""
    if case.upto == "config" or any(name.endswith("parallel-size") for name in case.options):
        return []
    names = [name for key in _BACKENDS if key in expect.chosen for name in expect.chosen[key].split("+")]
    lines = [line for name in names for line in statement("assert ", name, " in backends(config)", 0)]
    if words := [word for word in expect.speculator.casefold().split("|") if word]:
        lines += statement("assert any(map(speculator(engine).count, ", words, "))", 0)
    return lines


def _unchecked(expect: Expectation, case: EngineCase) -> list[str]:
    from_engine = bool(_engine_checks(expect, case))
    checked = ("runner", "graph_mode", *(_BACKENDS if from_engine else ()))
    others = {
        "a warning": expect.warning,
        "the speculator": expect.speculator and not from_engine,
        "the exception's class": expect.exception,
        "the oracles": expect.clean,
        f"what follows {' and '.join(case.exercises)}": case.exercises,
    }
    return [
        *(f"the {name}" for name in expect.chosen if name not in checked),
        *(name for name in expect.facts if name != "settings"),
        *(name for name, wanted in others.items() if wanted),
    ]
