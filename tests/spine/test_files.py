"""Users' files give one result however they were saved, or else a message with the file and the cause."""

import codecs
import contextlib
import json
from dataclasses import replace

import pytest
import tomli_w
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_harness.cli.try_command import serve_case
from vllm_harness.errors import HarnessError
from vllm_harness.files import reading
from vllm_harness.files.findings import read_findings, write_finding
from vllm_harness.files.known import read_known
from vllm_harness.files.reports import read_report
from vllm_harness.records.finding import Finding
from vllm_harness.records.report import GoldenResult, Report, SuiteResult
from vllm_harness.reports.json_report import render_json, report_to_json
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.suites.golden.format import built_in_folder, read_golden, read_goldens

LANGUAGES = {
    "json": (lambda data: json.dumps(data, indent=1, ensure_ascii=False), reading.read_json),
    "toml": (tomli_w.dumps, reading.read_toml),
    "yaml": (yaml.safe_dump, reading.read_yaml),
}
ENCODINGS = [
    (b"", "utf-8"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
]
ID = "crash-0123-01234567"
CASE = {"type": "engine", "options": {"dtype": "half"}}
FINDING = {
    "id": ID,
    "kind": "crash",
    "suite": "config",
    "summary": "",
    "where": "",
    "known": False,
    "case": CASE,
}
KNOWN = {"format": 1, "finding": [{"id": ID, "suite": "config", "reason": "why", "case": CASE}]}
REPORT = report_to_json(Report("fuzz", {"description": "x"}, {"config": SuiteResult({"accepted": 1})}))
REPORT["findings"] = [FINDING]

words = st.text('ab é漢"\\#:\n', max_size=6)
scalars = st.booleans() | st.integers(-(2**40), 2**40) | st.floats(-9, 9) | words
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)
tables = st.dictionaries(words, values, min_size=1, max_size=3)
cases = st.builds(EngineCase, options=tables, gpu=st.sampled_from(["T4", "h100"]), gpus=st.integers(1, 9))
findings = st.builds(Finding, st.just(ID), st.just("crash"), words, words, words, st.booleans(), cases)
suites = st.builds(SuiteResult, st.dictionaries(words, st.integers(1, 9), max_size=2), notes=tables)
reports = st.builds(
    Report,
    command=words,
    target=st.just({"description": "x"}),
    suites=st.dictionaries(words, suites, max_size=2),
    findings=st.lists(findings, max_size=1),
    goldens=st.lists(st.builds(GoldenResult, words, st.just("holds"), st.tuples(words)), max_size=2),
    problems=st.lists(words, max_size=1),
    seed=st.none() | st.integers(0, 9),
    extra=tables,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "file"


@pytest.mark.parametrize("language", LANGUAGES)
@settings(max_examples=40)
@given(data=tables, encoding=st.sampled_from(ENCODINGS), newline=st.sampled_from(["\n", "\r\n", "\r"]))
def test_encodings_and_line_ends_change_nothing(path, language, data, encoding, newline):
    dump, read = LANGUAGES[language]
    path.write_bytes(encoding[0] + dump(data).replace("\n", newline).encode(encoding[1]))
    assert read(path) == data


@pytest.mark.parametrize("language", LANGUAGES)
@settings(max_examples=60)
@given(at=st.integers(0, 120), cut=st.integers(0, 9), junk=st.binary(max_size=3))
def test_damaged_bytes_are_read_or_refused_by_name(path, language, at, cut, junk):
    dump, read = LANGUAGES[language]
    data = dump(KNOWN).encode()
    path.write_bytes(data[:at] + junk + data[at + cut :])
    try:
        assert isinstance(read(path), dict)
    except HarnessError as error:
        assert str(error).startswith(f"{path}: ")


def places(node):
    for key, item in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(item, dict | list):
            yield from places(item)


@pytest.mark.parametrize(
    ("document", "dump", "read"),
    [
        (KNOWN, tomli_w.dumps, read_known),
        (REPORT, json.dumps, read_report),
        (REPORT, json.dumps, read_findings),
    ],
)
@settings(max_examples=80)
@given(data=st.data(), wrong=values)
def test_any_value_in_any_place_is_read_or_refused_by_name(path, document, dump, read, data, wrong):
    document = json.loads(json.dumps(document))
    node, key = data.draw(st.sampled_from(list(places(document))))
    node[key] = wrong
    path.write_text(dump(document))
    try:
        read(path)
    except HarnessError as error:
        assert str(error).startswith(f"{path}: ")


@settings(max_examples=30)
@given(finding=findings)
def test_a_finding_survives_a_round_trip(path, finding):
    write_finding(path, finding, {})
    assert [replace(item, replay=finding.replay) for item in read_findings(path)] == [finding]


@settings(max_examples=30)
@given(report=reports, failed=st.booleans())
def test_a_report_survives_a_round_trip(path, report, failed):
    report.failed = failed and not report.new_findings
    path.write_text(render_json(report))
    read = read_report(path)
    for one in (read, report):
        one.findings = sorted((replace(item, replay="") for item in one.findings), key=repr)
    assert read == report


def known_with(**changes):
    return tomli_w.dumps({"format": 1, "finding": [KNOWN["finding"][0] | changes]})


ALIASES = "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_known, known_with(afects="x"), "finding[0]: unknown key 'afects'; did you mean 'affects'?"),
        (
            read_known,
            known_with(case={"option": {}}),
            "finding[0].case: unknown key 'option'; did you mean 'options'?",
        ),
        (
            read_known,
            known_with(suite="kernel"),
            "finding[0]: unknown suite",
        ),
        (read_known, known_with(upstream=["x"]), "finding[0].upstream[0]: expected a whole number"),
        (read_known, known_with(id="crash"), "is not a finding's id"),
        (read_known, "fromat = 1", "the key 'format' is missing"),
        (read_known, "format = 3\nnovel = 1", "format 3 is newer than 2"),
        (read_golden, "format = 2", "format 2 is newer than 1"),
        (read_findings, '{"format": 3}', "format 3 is newer than 2"),
        (read_report, '{"format": 3}', "format 3 is newer than 2"),
        (reading.read_json, '{"a": 1,\n"b": }', "line 2 column 6"),
        (reading.read_json, '{"a": 1, "a": 2}', "the key 'a' is given twice"),
        (reading.read_json, '{"a":' * 41 + "1" + "}" * 41, "nested deeper"),
        (reading.read_json, "[" * 100_000, "nested deeper"),
        (reading.read_toml, "a = " + "[" * 100_000, "nested deeper"),
        (reading.read_toml, "a" + ".a" * 100_000 + " = 1", "nested deeper"),
        (reading.read_toml, b"a = 1\nb = '\xe9'", "line 2 is not valid UTF-8"),
        (reading.read_yaml, "a: 1\n\tb: 2", "line 2 column 1"),
        (reading.read_yaml, "a: " + "[" * 50 + "]" * 50, "nested deeper"),
        (reading.read_yaml, "a: &a [*a]", "nested deeper"),
        (reading.read_yaml, f"k0: &k0 [1]\n{ALIASES}", "more than the limit of"),
        (reading.read_yaml, "a: !!python/name:os.getcwd", "could not determine a constructor"),
        (reading.read_yaml, "#" * 300_000, "larger than the limit of 256 KiB"),
        (reading.read_yaml, "- a", "expected a YAML object"),
    ],
    ids=lambda value: getattr(value, "__name__", None) or ascii(value[:30]),
)
def test_a_bad_file_is_refused_with_its_name_the_place_and_the_cause(path, read, content, message):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(HarnessError) as caught:
        read(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert message in str(caught.value)


def test_an_endless_file_is_refused(tmp_path):
    (tmp_path / "endless.json").symlink_to("/dev/zero")
    with pytest.raises(HarnessError, match="larger than the limit of 32 MiB"):
        reading.read_json(tmp_path / "endless.json")


def test_try_reads_a_config_and_a_model_saved_on_windows(tmp_path):
    (tmp_path / "config.json").write_text('{\r\n"hidden_size": 64\r\n}', encoding="utf-8-sig")
    (tmp_path / "serve.yaml").write_text("# ours\r\nmodel: .\r\nmax-model-len: 8\r\n", encoding="utf-8-sig")
    with contextlib.chdir(tmp_path):
        case = serve_case(["--config", "serve.yaml"])
    assert (case.model_config, case.yaml) == ({"hidden_size": 64}, "model: .\nmax-model-len: 8\n")


@pytest.mark.parametrize("number", ["NaN", "Infinity", "1" + "0" * 400])
def test_a_number_that_is_not_finite_is_refused(tmp_path, number):
    report = Report("check", {"description": "vLLM"}, {"config": SuiteResult(seconds=12.5)})
    (path := tmp_path / "report.json").write_text(render_json(report).replace("12.5", number))
    with pytest.raises(HarnessError, match=r"suites\.config\.seconds: expected a finite number"):
        read_report(path)


def test_a_golden_is_not_passed_over_for_the_case_of_its_suffix(tmp_path):
    (tmp_path / "OURS.TOML").write_text((built_in_folder() / "soft-cap-saturates.toml").read_text())
    assert "OURS" in [golden.name for golden in read_goldens([tmp_path])]


GOLDEN_UNTIL = (
    'format = 1\nsummary = "s"\ncheck = [{ title = "t", case = {}, expect = { clean = true }, until = "%s" }]'
)


@pytest.mark.parametrize(
    ("read", "text", "words"),
    [
        (read_golden, GOLDEN_UNTIL % " 0.36.0", "until is ' 0.36.0'; it must be a release number"),
        (
            read_known,
            'format = 2\nunsupported = [{ cause = "c", reason = "r", before = "next" }]',
            "before is",
        ),
        (
            read_known,
            'format = 2\nunsupported = [{ cause = "c", reason = "r", suite = "CONFIG" }]',
            "'config'[?]",
        ),
        (read_known, "format =\xa02", "no-break spaces"),
    ],
)
def test_a_slip_of_typing_is_named(tmp_path, read, text, words):
    (path := tmp_path / "typed.toml").write_text(text)
    with pytest.raises(HarnessError, match=words):
        read(path)


def test_a_release_may_be_written_as_its_tag(tmp_path, toy_target):
    (path := tmp_path / "typed.toml").write_text(GOLDEN_UNTIL % "v0.36.0")
    until = read_golden(path).check[0].until
    later = [replace(toy_target, version=version).is_at_least(until) for version in ("0.35.0", "0.36.0")]
    assert later == [False, True]
