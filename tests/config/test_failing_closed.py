"""Faults planted in real vLLM that once left a run green."""

import pytest

from vllm_harness import HarnessError, Session
from vllm_harness.cli.try_command import serve_case
from vllm_harness.commands.trying import run_try
from vllm_harness.files.known import built_in_list, read_known
from vllm_harness.records.report import Report
from vllm_harness.runner.search import Search
from vllm_harness.strategies import EngineCase
from vllm_harness.strategies.kernel.case import KernelCase

KNOWN = read_known(built_in_list())
EDITS = {
    "vllm/config/parallel.py": (
        "    def __post_init__(self) -> None:\n",
        '    def __post_init__(self) -> None:\n        if self.tensor_parallel_size == 2: {}["tp"]\n',
    ),
    "vllm/v1/attention/backends/flash_attn.py": (
        "\nimport torch\n",
        "\nimport torch\nimport flash_helpers\n",
    ),
    "vllm/v1/attention/backends/triton_attn.py": ("= attn_metadata.seq_lens\n", "= attn_metadata.seq_lenz\n"),
    "vllm/v1/attention/ops/triton_unified_attention.py": ("    sinks=None,\n", "    sink_scores=None,\n"),
}


def findings_of(session, command, upto="compile", **fields):
    report, outcome = run_try(session, serve_case(command.split(), upto=upto, **fields), known=KNOWN)
    return outcome.verdict, [(item.known, item.severity, item.summary) for item in report.findings]


def test_a_known_crash_does_not_excuse_another_in_its_function(planted):
    verdict, [(known, severity, summary)] = findings_of(planted, "dense -tp 2", "config")
    assert (verdict, known, severity, summary[:14]) == ("crashed", False, "outage", "KeyError: 'tp'")
    _, [(known, *_)] = findings_of(
        planted, "dense -dp 2 --distributed-executor-backend external_launcher", "config"
    )
    assert known


def test_a_backend_that_cannot_be_imported_is_a_finding_though_another_is_chosen(planted):
    _, findings = findings_of(planted, "dense", "build")
    assert any("flash_attn cannot be imported" in summary and not known for known, _, summary in findings)


def test_an_error_in_a_forward_pass_is_vllms(planted):
    verdict, findings = findings_of(planted, "dense --attention-backend TRITON_ATTN")
    assert verdict == "crashed"
    assert any("seq_lenz" in summary for *_, summary in findings)


def test_a_renamed_parameter_is_a_loss(planted):
    search = Search(planted, "kernels", report := Report("check", {}), known=KNOWN)
    search.run([KernelCase("decode"), KernelCase("unified", sinks=True)])
    search.finish()
    assert report.exit_status == 2
    assert "unified_attention takes no sinks" in report.problems[0]


def test_the_assert_that_an_h100_dies_on_is_met(pinned):
    outcome = pinned.run(
        serve_case(["sliding", "--dtype=float32", "--kv-cache-dtype=fp8_e5m2"], upto="compile")
    )
    assert (outcome.verdict, outcome.error.function) == ("crashed", "Attention.forward")


def test_a_broken_invariant_is_no_refusal(pinned):
    options = {"speculative-config.method": "mtp", "speculative-config.num_speculative_tokens": 1}
    (violation,) = pinned.judge("config", EngineCase(options=options))
    assert (violation.kind, "Duplicate layer name" in violation.message) == ("crash", True)


@pytest.mark.parametrize(
    "case",
    [
        EngineCase(options={"model-impl": "terratorch"}, upto="config"),
        EngineCase(model="interleaved", options={"kv-cache-dtype": "turboquant_3bit_nc"}),
        EngineCase(options={"compilation-config.use_breakable_cudagraph": True}, upto="config"),
    ],
    ids=["a missing package", "too few layers", "documented"],
)
def test_what_is_no_defect_is_no_finding(pinned, case):
    assert pinned.judge("config", case) == []


def test_nothing_that_we_add_to_a_command_changes_its_verdict(pinned):
    cases = [
        serve_case([model, "--video-pruning-rate", "-1.0"], upto="config")
        for model in ("dense", "multimodal")
    ]
    assert [pinned.run(case).verdict for case in cases] == ["crashed", "crashed"]


def test_a_verdict_does_not_depend_on_this_machines_compilers(pinned, monkeypatch, tmp_path):
    case = serve_case(["moe", "--moe-backend", "flashinfer_cutlass", "-tp", "2"])
    seen = []
    for programs in ((), ("nvcc", "ninja", "gcc", "cc")):
        for name in programs:
            (tmp_path / name).write_text("#!/bin/sh\necho release 9.0\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        with Session(pinned.target, jobs=1) as session:
            outcome = session.run(case)
        seen.append((outcome.verdict, outcome.message, outcome.chosen))
    assert seen[0] == seen[1] == ("accepted", "", pinned.run(case).chosen)


def test_a_b200_gets_the_kernels_that_it_would_download(pinned):
    outcome = pinned.run(serve_case(["qwen3", "--kv-cache-dtype", "nvfp4"], gpu="B200"))
    assert (outcome.verdict, outcome.message) == ("accepted", "")


NESTED = """
def register():
    from vllm import ModelRegistry

    def path():
        return "vllm.model_executor.models.llama:LlamaForCausalLM"

    ModelRegistry.register_model("Nested", path())
"""


def test_a_plugin_with_a_nested_function_is_loaded_and_an_idle_one_is_an_error(pinned, tmp_path):
    (tmp_path / "nested.py").write_text(NESTED)
    (tmp_path / "idle.py").write_text(NESTED.rpartition("    ModelRegistry.")[0])
    case = EngineCase(model_config={"architectures": ["Nested"]}, upto="config")
    loaded = pinned.run(case.replace(plugins=(str(tmp_path / "nested.py"),)))
    assert loaded.facts["settings"]["model_config.architecture"] == "Nested"
    with pytest.raises(HarnessError, match="registers nothing"):
        pinned.run(case.replace(plugins=(str(tmp_path / "idle.py"),)))
