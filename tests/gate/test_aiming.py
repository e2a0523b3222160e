"""Cases that are made for a changed function, from what it reads and what leads to it."""

import random

import pytest

from vllm_harness.source.edits import Edits
from vllm_harness.source.subjects import Subjects
from vllm_harness.strategies import EngineCase
from vllm_harness.strategies.engine.aiming import Aim, Subject
from vllm_harness.strategies.engine.option_space import Option, OptionSpace
from vllm_harness.targets.target import Target

from ..spine.toy.suite import ToySuite, case

LAYER = """
class Folder:
    def fold(self, rows, config):
        if not self.cache_config.folds:
            return rows
        width = config.fold_width
        if getattr(config, "layout", None) == "striped":
            return rows[:width]
        return rows
"""
RUNNER = """
def start(settings):
    if settings.enable_origami:
        return Folder()
"""
SPACE = OptionSpace(
    (
        Option("enable-origami", (True,)),
        Option("kv-cache-dtype", ("fp8", "folded_pages")),
        Option("unrelated-size", (1, 2)),
        Option("kv-transfer-config.fold_width", (4,)),
    )
)
REFUSAL = "        raise ValueError("


@pytest.fixture
def subject(tmp_path, pinned_target):
    def tree(name, layer):
        (package := tmp_path / name / "vllm").mkdir(parents=True)
        (package / "folded_pages.py").write_text(layer)
        (package / "runner.py").write_text(RUNNER)
        return Target(name, pinned_target.python, package, "1")

    subjects = Subjects(Edits(tree("base", LAYER), tree("head", LAYER.replace(":width]", ":-1]"))))
    (function,) = subjects.changed
    return subjects.read(*function)


def test_a_function_is_read_for_its_conditions_its_callers_and_what_the_change_removed(subject):
    assert (subject.function, subject.keys) == ("Folder.fold", ("fold_width", "layout"))
    assert "folds" in subject.far
    assert "enable_origami" in subject.way_in


def test_cases_take_the_way_in_and_the_value_that_names_the_file_and_nothing_else(subject):
    cases = Aim(subject, SPACE, random.Random(0)).cases([EngineCase()], 30, has_entered=False)
    assert {"enable-origami": True, "kv-cache-dtype": "folded_pages"} in [item.options for item in cases]
    assert {name for item in cases for name in item.options} == {"enable-origami", "kv-cache-dtype"}
    assert any(item.target_json["head_dim"].bit_count() > 1 for item in cases)


def test_a_key_is_edited_where_the_checkpoint_has_it_and_may_take_a_value_that_the_code_names(subject):
    aim, config = Aim(subject, SPACE, random.Random(0)), {"text_config": {"fold_width": 8, "other": 1}}
    edits = [aim.checkpoint_edit(config) for _ in range(40)]
    assert {"layout": "striped"} in edits
    assert {"text_config": {"fold_width": 16, "other": 1}} in edits


def test_a_registered_architecture_stays_whatever_profile_an_option_would_have():
    subject = Subject("vllm/models/own.py", 1, "Own.lora_for_experts", "")
    parent = EngineCase("Own", {"hidden_size": 64})
    cases = Aim(subject, SPACE, random.Random(0)).cases([parent], 10, has_entered=True)
    assert {item.model for item in cases} == {"Own"}
    assert any("enable-lora" in item.options for item in cases)


@pytest.mark.parametrize("fault", ["options['absent']", "pass"])
def test_an_aimed_case_is_a_finding_only_if_the_base_passes_it(gate, checkout, monkeypatch, fault):
    monkeypatch.setattr(ToySuite, "fixed", [case(size=95)])
    checkout.edit(REFUSAL, f"        if options.get('turbo'):\n            {fault}\n{REFUSAL}")
    checkout.base = checkout.commit("turbo")
    checkout.edit(f"            {fault}\n", "            options['absent'] + 1\n")
    run = gate()
    assert {"size": 95, "turbo": True} in run.ran
    assert (run.status, len(run.report["findings"])) == ((1, 1) if fault == "pass" else (0, 0))


def test_a_diff_aims_too(harness, checkout, monkeypatch):
    monkeypatch.setattr(ToySuite, "fixed", [case(size=95)])
    checkout.edit(REFUSAL, f"        if options.get('turbo'):\n            options['absent']\n{REFUSAL}")
    run = harness("diff", checkout.base, checkout.path, "--only", "kernels")
    assert [(item["kind"], item["case"]["options"]["turbo"]) for item in run.report["changes"]] == [
        ("newly-crashes", True)
    ]
