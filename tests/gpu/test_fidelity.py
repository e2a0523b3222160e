"""The software GPU against the record of a real H100."""

import dataclasses
import json

import pytest

from vllm_harness import HarnessError
from vllm_harness.commands.fidelity import run_fidelity
from vllm_harness.files.hardware import read_hardware_rows
from vllm_harness.files.known import built_in_list

ROWS = read_hardware_rows(built_in_list().with_name("hardware.jsonl"))
ROW = {"gpu": "H100", "vllm": "0.35.0", "result": "served", "case": {"model": "hybrid"}}


def test_every_recorded_failure_and_a_sample_of_successes_agree(pinned):
    died = [row for row in ROWS if row.result == "died"]
    report, comparisons = run_fidelity(
        pinned, [*died, *[row for row in ROWS if row.result == "served"][::16]]
    )
    assert [item for item in comparisons if not item.agrees] == []
    assert (report.exit_status, len(died)) == (0, 9)


@pytest.mark.parametrize("change", [{"result": "served"}, {"where": "elsewhere"}, {"error": "KeyError"}])
def test_another_result_place_or_error_disagrees(pinned, change):
    row = dataclasses.replace(next(row for row in ROWS if row.where == "Attention.forward"), **change)
    report, _ = run_fidelity(pinned, [row])
    assert report.exit_status == 1
    assert (
        f"row {row.n}: the hardware says {row.result}, the software GPU died"
        in report.suites["config"].lines[-1]
    )


def test_a_row_without_a_format_is_read_as_the_first(tmp_path):
    text = f"{json.dumps(ROW)}\r\n\r\n{json.dumps(ROW | {'format': 1})}"
    (file := tmp_path / "rows.jsonl").write_text(text, encoding="utf-8-sig")
    rows = read_hardware_rows(file)
    assert [(row.n, row.case.target_json["linear_num_value_heads"]) for row in rows] == [(1, 8), (3, 8)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "holds no rows"),
        (json.dumps(ROW) + "\n{", "line 2"),
        ("[1]", "line 1 is not an object"),
        (json.dumps(ROW | {"result": "fine"}), "line 1.*fine"),
        (json.dumps(ROW | {"gpu": "H99"}), "line 1.*H99"),
        (json.dumps(ROW | {"format": 9}), "upgrade"),
    ],
)
def test_a_bad_record_names_its_cause(tmp_path, text, words):
    (file := tmp_path / "rows.jsonl").write_text(text)
    with pytest.raises(HarnessError, match=words):
        read_hardware_rows(file)
