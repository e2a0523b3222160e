"""A golden as a plain pytest file that needs only vLLM."""

from __future__ import annotations

import pprint
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources

from vllm_harness.errors import HarnessError
from vllm_harness.reports.bug_report import reproducer
from vllm_harness.reports.serve_script import Invocation, invocation, what_it_lacks
from vllm_harness.reports.text import clipped, printable
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.gpus import DEFAULT_GPU, GPUS
from vllm_harness.suites.golden.format import Check, Expectation, Golden

_CHOICES = {
    "runner": '("V2" if getattr(config, "use_v2_model_runner", True) else "V1")',
    "graph_mode": "config.compilation_config.cudagraph_mode.name",
}
_BACKENDS = ("backend", "draft_backend")
_CONFIG = "make_config(words)"
_SCRIPT_TEST = """
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def {name}():
{comment}
    subprocess.run([sys.executable, "-c", {constant}], check=True)
"""


@dataclass(frozen=True)
class Export:
    text: str
    left_out: tuple[str, ...]  # what only the harness can check


class _NotExportable(Exception):
    pass


class _Exporter:
    def __init__(self) -> None:
        self.constants: dict[str, str] = {}  # names, by their source text
        self.left_out: list[str] = []

    def test(self, name: str, check: Check) -> str:
        if isinstance(check.case, EngineCase):
            return self._engine_test(name, check, check.case)
        steps = reproducer(check.case)
        if steps.language != "python" or not check.expect.clean:
            raise _NotExportable("the harness's oracles")
        constant = self._constant("SCRIPT", _string(steps.script))
        return _SCRIPT_TEST.format(
            name=name, comment=_comment(check.title, "    "), constant=constant
        ).strip()

    def _engine_test(self, name: str, check: Check, case: EngineCase) -> str:
        if lacking := what_it_lacks(case):
            raise _NotExportable(lacking[0])
        if check.expect.verdict not in ("accepted", "refused"):
            raise _NotExportable("the harness's oracles")
        lines = [_comment(check.title)]
        conditions = [f"has {feature}" for feature in check.needs]
        conditions += [f"is older than {check.until}"] if check.until else []
        lines += [_comment(f"This holds only while vLLM {' and '.join(conditions)}.")] if conditions else []
        lines += self._setup(invocation(case))
        lines += (
            _refusal(check.expect, case) if check.expect.verdict == "refused" else _acceptance(check, case)
        )
        if parts := _unchecked(check.expect, case):
            self.left_out.append(f"{check.title}: {', '.join(parts)}")
            lines.append(_comment(f"Not checked here: {', '.join(parts)}."))
        return "\n".join([f"def {name}(monkeypatch):", *_indented(lines)])

    def _setup(self, call: Invocation) -> Iterator[str]:
        for path, content in call.files.items():
            stem = re.sub(r"\W", "_", path.removesuffix("/config.json").removesuffix(".json")).upper()
            yield f"write({path!r}, {self._constant(stem, _literal(content))})"
        yield from (f"monkeypatch.setenv({name!r}, {value!r})" for name, value in call.env.items())
        yield f"words = {_literal(['--model', *call.words()], compact=True)}"

    def _constant(self, stem: str, source: str) -> str:
        others = sum(name.startswith(stem) for name in self.constants.values())
        return self.constants.setdefault(source, f"{stem}_{others + 1}" if others else stem)


def export_golden(golden: Golden) -> Export:
    exporter = _Exporter()
    tests: dict[str, str] = {}
    for check in golden.check:
        name = "test_" + "_".join(re.findall("[a-z0-9]+", check.title.lower()))[:70].rstrip("_")
        name += f"_{len(tests) + 1}" if name in tests else ""
        try:
            tests[name] = exporter.test(name, check)
        except _NotExportable as need:
            exporter.left_out.append(f"{check.title}: the whole check, which needs {need}")
    if not tests:
        raise HarnessError(f"no check of {golden.name} can stand alone: {'; '.join(exporter.left_out)}")
    upstream = f" See vLLM pull requests {', '.join(map(str, golden.upstream))}." if golden.upstream else ""
    header = f"# SPDX-License-Identifier: Apache-2.0\n{_comment(golden.summary + upstream)}"
    preamble = (resources.files(__package__) / "exported_preamble.txt").read_text().strip()
    if not any("subprocess" in test for test in tests.values()):
        preamble = preamble.replace("import subprocess\nimport sys\n", "")
    constants = [f"{name} = {source}" for source, name in exporter.constants.items()]
    return Export(
        "\n\n\n".join([f"{header}\n\n{preamble}", *constants, *tests.values()]) + "\n",
        tuple(exporter.left_out),
    )


def _start(case: EngineCase, config: str) -> str:
    """Only a case that names its GPU is about that GPU."""
    gpu = f", capability={GPUS[case.gpu].capability}" if case.gpu != DEFAULT_GPU else ""
    return f"start_engine({config}{gpu})"


def _refusal(expect: Expectation, case: EngineCase) -> list[str]:
    before, refused = [], _CONFIG
    if case.upto != "config" and expect.stage is None:
        refused = _start(case, _CONFIG)
    elif case.upto != "config" and expect.stage != "config":
        before, refused = [f"config = {_CONFIG}"], _start(case, "config")
    raises = ["with pytest.raises(REFUSALS) as refusal:", f"    {refused}"]
    return [*before, *raises, *(_message_checks(expect, "refusal.value") or ["assert str(refusal.value)"])]


def _acceptance(check: Check, case: EngineCase) -> list[str]:
    values, choices = _value_checks(check.expect), _engine_checks(check.expect, case)
    start = [] if case.upto == "config" else [("chosen = " if choices else "") + _start(case, "config")]
    # Starting the engine may change the config, but without a GPU the values can still be checked.
    body = [f"config = {_CONFIG}", *values, *start, *choices] if values or start else [_CONFIG]
    if refusal := next((other for other in check.or_expect if other.verdict == "refused"), None):
        handler = _message_checks(refusal, "error") or ["assert str(error)"]
        return ["try:", *_indented(body), "except (ValueError, RuntimeError) as error:", *_indented(handler)]
    return body


def _message_checks(expect: Expectation, error: str) -> list[str]:
    message = f"str({error}).casefold()"
    lines = []
    for words in expect.message:
        lines.append(
            "assert " + " or ".join(f"{choice!r} in {message}" for choice in words.casefold().split("|"))
        )
    for words in expect.message_lacks:
        lines += [f"assert {choice!r} not in {message}" for choice in words.casefold().split("|")]
    return lines + ([f"assert exception_name({error}) == {expect.exception!r}"] if expect.exception else [])


def _value_checks(expect: Expectation) -> list[str]:
    settings = [
        f"assert setting(config, {name!r}) == {value!r}"
        for name, value in expect.facts.get("settings", {}).items()
    ]
    return settings + [
        f"assert {_CHOICES[name]} == {value!r}" for name, value in expect.chosen.items() if name in _CHOICES
    ]


def _engine_checks(expect: Expectation, case: EngineCase) -> list[str]:
    """With several GPUs, the model is in other processes."""
    if case.upto == "config" or any(name.endswith("parallel-size") for name in case.options):
        return []
    backends = [name for key in _BACKENDS if key in expect.chosen for name in expect.chosen[key].split("+")]
    lines = [f'assert {name!r} in chosen["backends"]' for name in backends]
    words = [f'{word!r} in chosen["speculator"]' for word in expect.speculator.casefold().split("|") if word]
    return lines + (["assert " + " or ".join(words)] if words else [])


def _unchecked(expect: Expectation, case: EngineCase) -> list[str]:
    from_engine = bool(_engine_checks(expect, case))
    checked = (*_CHOICES, *(_BACKENDS if from_engine else ()))
    others = {
        "a warning": expect.warning,
        "the speculator": expect.speculator and not from_engine,
        "the oracles": expect.clean,
    }
    return [
        *(f"the {name}" for name in expect.chosen if name not in checked),
        *(name for name in expect.facts if name != "settings"),
        *(name for name, wanted in others.items() if wanted),
    ]


def _indented(lines: list[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def _comment(text: str, indent: str = "") -> str:
    lead = f"{indent}# "
    return textwrap.fill(clipped(printable(text), 2000), 84, initial_indent=lead, subsequent_indent=lead)


def _literal(value: object, *, compact: bool = False) -> str:
    return pprint.pformat(value, indent=1, width=76, sort_dicts=False, compact=compact)


def _string(text: str) -> str:
    plain = "'''" not in text and printable(text) == text
    return f"r'''\n{text}\n'''" if plain else repr(text)
