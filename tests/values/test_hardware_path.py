"""`--device cuda` and the exported script, with the software GPU standing where a real one would."""

import dataclasses
from pathlib import Path

import pytest
from click.testing import CliRunner

from vllm_harness import HarnessError, Session
from vllm_harness.cli.main import cli
from vllm_harness.commands.fidelity import record_hardware
from vllm_harness.commands.trying import run_try
from vllm_harness.files.hardware import read_hardware_rows, write_hardware_rows
from vllm_harness.reports.bug_report import reproducer
from vllm_harness.strategies import EngineCase
from vllm_harness.strategies.engine.factors import TP, Change
from vllm_harness.strategies.engine.requests import Request
from vllm_harness.strategies.engine.runs import run_case, serving
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.suites.config.plan import ConfigSuite

ON_HARDWARE = SuiteOptions(device="cuda")
SHORT = serving(Request(prompt=3, new=3), Request(prompt=9, new=3))
SOUND, WRONG = (run_case(EngineCase(), model, SHORT) for model in ("dense", "sliding"))  # a known finding
TWO_RANKS = run_case(EngineCase(), "dense", Change({TP: 2}))


@pytest.fixture(scope="module")
def as_if_real(pinned_target):
    with Session(pinned_target, ON_HARDWARE, jobs=1) as session:
        spec = session.worker_for(SOUND)
        path = (("PYTHONPATH", str(Path(__file__).parent)),)
        session.worker_for = lambda _case: dataclasses.replace(spec, handler="as_if_real:AsIfReal", env=path)
        yield session


@pytest.mark.parametrize(
    ("case", "is_real"),
    [
        (SOUND, True),
        (EngineCase(upto="serve", options={TP: 1}), True),
        (EngineCase(upto="build"), False),
        (SOUND.replace(gpu="T4"), False),
        (TWO_RANKS, False),
        (SOUND.replace(arguments=("--pipeline_parallel_size=2",)), False),
    ],
)
def test_hardware_takes_the_cases_that_one_gpu_can_run(case, is_real):
    assert ConfigSuite(ON_HARDWARE, None).worker(case).real_gpu == is_real
    assert not ConfigSuite(SuiteOptions(), None).worker(case).real_gpu


def test_try_never_passes_the_software_gpu_off_as_hardware(as_if_real):
    with pytest.raises(HarnessError, match="several ranks"):
        run_try(as_if_real, TWO_RANKS)


def test_a_record_holds_what_the_gpu_did(as_if_real, tmp_path):
    report, rows = record_hardware(as_if_real, [SOUND, WRONG, TWO_RANKS])
    assert [(row.gpu, row.result) for row in rows] == [("H100", "served"), ("H100", "wrong-output")]
    assert report.suites["config"].lines[0] == "2 of 3 cases recorded"
    write_hardware_rows(tmp_path / "rows.jsonl", rows)
    assert read_hardware_rows(tmp_path / "rows.jsonl") == rows


@pytest.mark.parametrize(
    ("flags", "words"), [("--device cuda", "never overwritten"), ("--cases x", "--device cuda")]
)
def test_fidelity_keeps_an_earlier_record(tmp_path, flags, words):
    (file := tmp_path / "rows.jsonl").write_text("kept")
    result = CliRunner().invoke(cli, ["fidelity", str(file), *flags.split()])
    assert words in f"{result.output} {result.exception}"
    assert file.read_text() == "kept"


@pytest.mark.parametrize(("case", "words"), [(SOUND, ""), (WRONG, "rounding explains up to")])
def test_the_exported_script_fails_on_wrong_output_alone(as_if_real, case, words):
    script = reproducer(case).script
    assert "vllm_harness" not in script
    outcome = as_if_real.run(case.replace(files={"script.py": script}))
    assert outcome.verdict == ("crashed" if words else "accepted"), outcome
    assert words in outcome.message
