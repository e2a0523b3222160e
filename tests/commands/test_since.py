import json
from pathlib import Path

import pytest

from vllm_harness.suites.golden import format as golden

from ..spine.toy.suite import ToySuite, case


@pytest.fixture
def check(on_toy, monkeypatch, tmp_path):
    (tmp_path / "none").mkdir()
    monkeypatch.setattr(golden, "built_in_folder", lambda: tmp_path / "none")
    monkeypatch.setattr(ToySuite, "fixed", [case(size=3), case(size=9, fast=True), case(size=95)])

    def run(suite, base, head):
        arguments = ["--only", suite, "--known", "none", "--json", "out.json"]
        status = on_toy("check", "--vllm", head, "--since", base, *arguments).status
        return status, [item["known"] for item in json.loads(Path("out.json").read_text())["findings"]]

    return run


def test_only_a_finding_that_the_base_lacks_fails(check, repository):
    base = repository.commit("base")
    assert check("config", base, repository.commit("move")) == (0, [True])
    status, known = check("config", base, repository.commit("typo", "options['size']", "options['sise']"))
    assert (status, sorted(known)) == (1, [False])  # the old one does not reach the typo


def test_a_golden_is_excused_check_by_check(check, repository):
    checks = "".join(
        f'[[check]]\ntitle = "{size}"\ncase = {{ options = {{ size = {size} }} }}\n'
        f'expect = {{ verdict = "accepted" }}\n'
        for size in (95, 85)
    )
    Path("vllm-goldens").mkdir()
    Path("vllm-goldens/sizes.toml").write_text(f'format = 1\nsummary = "Sizes."\n{checks}')
    base = repository.commit("base")
    assert check("golden", base, repository.commit("move")) == (0, [True])
    assert check("golden", base, repository.commit("tighter", "> 90", "> 80")) == (1, [False])
