"""Output is compared with the base's bit for bit, and a difference is traced to its hunk."""

import json
from pathlib import Path

import pytest
import torch

from vllm_harness.kernels.sketches import sketch
from vllm_harness.records.outcome import Outcome
from vllm_harness.runner.comparing.outputs import output_gap

from ..spine.toy.suite import ToySuite, case

torch.manual_seed(0)
ROWS, WEIGHT = torch.randn(16, 64), torch.rand(64) + 0.5


def outcome(norm):
    layers = {
        "layers.0.embed": ROWS.bfloat16(),
        "layers.0.norm": norm.bfloat16(),
        "layers.0.mlp": norm.bfloat16() ** 2,
    }
    outputs = [sketch(name, rows, is_layer=True) for name, rows in layers.items()]
    return Outcome(
        "accepted", "run", facts={"outputs": [*outputs, sketch("the result", layers["layers.0.mlp"].sum(1))]}
    )


def normed(epsilon=1e-6):
    return ROWS * (ROWS.square().mean(1, keepdim=True) + epsilon).rsqrt()


@pytest.mark.parametrize(
    ("changed", "is_rounding"),
    [
        (normed().bfloat16() * WEIGHT, True),
        (normed(1e-2) * WEIGHT, False),
        (normed() * WEIGHT.flip(0), False),
    ],
    ids=["another order of rounding", "a larger epsilon", "wrong weights"],
)
def test_a_difference_has_a_first_layer_and_is_told_from_rounding(changed, is_rounding):
    gap = output_gap(outcome(normed() * WEIGHT), outcome(changed))
    assert (gap.first, gap.is_rounding, gap.size > 0) == ("layers.0.norm", is_rounding, True)


def test_the_same_bits_are_no_difference():
    assert output_gap(outcome(normed() * WEIGHT), outcome(WEIGHT * normed())) is None


@pytest.fixture
def computing(checkout, monkeypatch):
    monkeypatch.setattr(ToySuite, "fixed", [case(size=3, computes=True)])
    return checkout


def test_a_refactoring_is_bit_identical(gate, computing):
    computing.edit("size * 2", "2 * size")
    run = gate()
    assert (run.status, run.report["changes"]) == (0, [])
    assert "output is bit-identical in 1 case" in run.headline


def test_a_change_of_output_names_its_hunk_and_fails_only_a_diff(gate, harness, computing):
    computing.edit("cases_seen += 1", "cases_seen = cases_seen + 1")
    computing.edit("size * 2", "size * 2.5")
    computing.edit("return getattr(", "return  getattr(*(), ")
    run = gate("--annotations", "notes", "--junit", "junit")
    (change,) = run.report["changes"]
    line = computing.line_of("size * 2.5")
    assert (run.status, change["kind"], change["output"]["is_rounding"]) == (0, "output", False)
    assert f"from the change at vllm/engine.py:{line} (compute)" in change["cause"]
    assert f"::warning file=vllm/engine.py,line={line}," in Path("notes").read_text()
    assert "<failure" not in Path("junit").read_text()
    compared = harness("diff", computing.base, computing.path, "--only", "kernels")
    assert (compared.status, [item["id"] for item in compared.report["changes"]]) == (1, [change["id"]])


def test_a_finding_names_the_one_of_its_hunks_that_causes_it(gate, computing):
    computing.edit(
        "cases_seen += 1", "cases_seen = cases_seen + 1\n    options = {**options, 'slot': 'none'}"
    )
    computing.edit("time.sleep(options.get(", "time.sleep(0 + options.get(")
    computing.edit('if action == "segfault"', 'if "segfault" == action')
    (finding,) = gate().report["findings"]
    assert f"from the change at vllm/engine.py:{computing.line_of('cases_seen + 1')} " in finding["summary"]
    assert json.loads(Path("out.json").read_text())["locations"][0]["line"] == computing.line_of(
        "cases_seen + 1"
    )
