"""The table of touchpoints is complete, and a target that lacks one of them never passes in silence."""

import ast
import re
from pathlib import Path

import pytest

from vllm_harness.commands.check import run_check
from vllm_harness.commands.doctor import run_doctor
from vllm_harness.commands.trying import run_try
from vllm_harness.inside.touchpoints.checking import missing_touchpoints
from vllm_harness.inside.touchpoints.lookup import Source
from vllm_harness.inside.touchpoints.table import touchpoints
from vllm_harness.records.events import ignore
from vllm_harness.runner.session import Session
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.kernel.corpus import read_corpus
from vllm_harness.strategies.kernel.specs import KERNELS
from vllm_harness.strategies.operator.specs import OPERATORS
from vllm_harness.strategies.speculative.case import RunCase
from vllm_harness.strategies.speculative.sampler_cases import VerifyCase
from vllm_harness.targets.overlay import edited_target

ROOT = Path(__file__).parents[2]
WORKER_CODE = [
    path
    for folder in ("harness/gpu", "harness/inside", "kernels/adapters", "kernels/operators")
    for path in (ROOT / folder).rglob("*.py")
]
BUILT = EngineCase(upto="build")
# Ten renames that vLLM itself would survive: the file, the name there, and a case that relies on it.
RENAMES = [
    ("v1/worker/gpu/model_runner.py", "profile_cudagraph_memory", BUILT),
    ("v1/worker/gpu/cudagraph_utils.py", "use_breakable_cg", BUILT),
    ("compilation/compiler_interface.py", "trigger_inductor_lazy_init", BUILT),
    ("distributed/utils.py", "cpu_all_reduce_", BUILT.with_options({"tensor-parallel-size": 2})),
    ("config/compilation.py", "prefill_cudagraph_capture_token_sizes", EngineCase(upto="serve")),
    ("model_executor/kernels/linear/cute_dsl/ll_bf16.py", "ll_bf16_gemm", EngineCase(upto="run")),
    ("v1/core/sched/output.py", "mamba_prefill_checkpoints", "scheduler"),
    ("v1/worker/gpu/spec_decode/autoregressive/speculator.py", "advance_draft_positions", RunCase()),
    ("v1/worker/gpu/spec_decode/rejection_sampler_utils.py", "fly_window_size", VerifyCase("standard")),
    ("v1/attention/ops/triton_merge_attn_states.py", "merge_attn_states", "merge"),
]


def renamed(target, *renames):
    texts = {
        f"vllm/{file}": re.sub(rf"\b{name}\b", f"{name}2", (target.package / file).read_text())
        for file, name in renames
    }
    return edited_target(target, texts)


def test_the_pinned_release_lacks_nothing(pinned):
    report = run_doctor(pinned, ignore)
    assert (report.problems, report.exit_status, report.extra["checked"] > 500) == ([], 0, True)


@pytest.mark.parametrize(("file", "name", "case"), RENAMES, ids=[name for _, name, _ in RENAMES])
def test_a_rename_is_named_and_its_cases_are_unsupported(pinned_target, file, name, case):
    target = renamed(pinned_target, (file, name))
    assert name in {re.findall(r"\w+", item.path)[-1] for item in missing_touchpoints(target.package)}
    with Session(target, jobs=1) as session:
        if case == "scheduler":
            case = session.suite("scheduler").check_cases()[0]
        elif case == "merge":
            case = next(item for item in read_corpus(production=False) if item.kernel == "merge")
        outcome = session.run(case)
    assert (outcome.verdict, name in outcome.message, "doctor" in outcome.message) == (
        "unsupported",
        True,
        True,
    )


def test_doctor_names_all_ten_at_once_and_runs_do_not_pass(pinned_target):
    with Session(renamed(pinned_target, *(item[:2] for item in RENAMES)), jobs=1) as session:
        report = run_doctor(session, ignore)
        assert report.exit_status == 2
        for _, name, _ in RENAMES:
            assert any(name in problem and "It affects: " in problem for problem in report.problems)
        assert run_try(session, BUILT)[0].exit_status == 2
        assert run_check(session, ["scheduler"]).exit_status == 2


def test_doctor_says_where_a_name_has_moved_to(pinned_target):
    source = (pinned_target.package / "utils/jit_monitor.py").read_text()
    edits = {"vllm/utils/jit_monitor.py": "", "vllm/utils/jit_watch.py": source}
    with Session(edited_target(pinned_target, edits), jobs=1) as session:
        assert any("vllm/utils/jit_watch.py" in problem for problem in run_doctor(session, ignore).problems)


def test_doctor_exits_2_on_a_package_that_only_calls_itself_vllm(cli, toy):
    result = cli("doctor", "--vllm", toy.name)
    assert (result.status, "vllm.entrypoints.cli.serve:run_server is missing" in result.out) == (2, True)


def test_a_name_is_followed_through_imports_and_base_classes(tmp_path):
    (package := tmp_path / "vllm").mkdir()
    (package / "__init__.py").write_text("from .child import *\n")
    (package / "base.py").write_text("class Base:\n    def run(self, size):\n        self.kept = size\n")
    (package / "child.py").write_text(
        "from vllm import base\nif True:\n    class Child(base.Base, dict): ...\n"
    )
    asked = [
        "Child.kept",
        "Child.run(size)",
        "base.Base",
        "Child.run(width)",
        "Child.lost",
        "Gone",
        "gone.Base",
    ]
    assert [Source(package).has("vllm", path) for path in asked] == [True] * 3 + [False] * 4


def nodes():
    return [(path.name, node) for path in WORKER_CODE for node in ast.walk(ast.parse(path.read_text()))]


def test_every_import_from_vllm_is_in_the_table():
    listed = {tuple(re.findall(r"\w+", item.name)) for item in touchpoints()}
    imported = {
        (*node.module.split("."), alias.name)
        for _, node in nodes()
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm"
        for alias in node.names
    }
    imported |= {
        tuple(node.value.split("."))
        for file, node in nodes()
        if isinstance(node, ast.Constant)
        and re.fullmatch(r"vllm(\.\w+)+", str(node.value))
        and file != "sources.py"
        and not node.value.endswith("_plugins")  # groups of entry points
    }
    assert {name for name in imported if not any(item[: len(name)] == name for item in listed)} == set()


# Of Python, torch, Triton, transformers, FlashInfer and the harness itself.
NOT_VLLMS = """
    errors register handlers cases name decorator_list body end_lineno end_col_offset default metadata
    runner _parameters model_type test iter init value optimized norm group_size n_groups
    num_experts_per_tok gpu_only crop_size size text_config fuzz_setup do_not_compile signal collect
    entry_points dictConfig get_device_capability run compile _compile_fx_inner prune_configs _bench
    check_disk_cache error_message data_ptr isend irecv empty init_process_group new_group _is_in_bad_fork
    build_and_load prepare filter_metainfo choose_one never_computed _dlopen _get_packet create_handle call
    get_max_active_clusters quantization_config
"""


def test_every_name_that_is_patched_or_may_be_absent_is_in_the_table():
    listed = {word for item in touchpoints() for word in re.findall(r"\w+", item.path)}
    asked = {
        (file, node.args[1].value)
        for file, node in nodes()
        if isinstance(node, ast.Call)
        and getattr(node.func, "id", "") in ("getattr", "hasattr", "replace", "replace_everywhere")
        and len(node.args) > 1
        and isinstance(node.args[1], ast.Constant)
    }
    known = listed | set(NOT_VLLMS.split())
    assert {item for item in asked if item[1] not in known and not item[1].startswith("__")} == set()


def test_each_part_is_one_that_cases_need():
    kernels = {part.partition(":")[2] for item in touchpoints() for part in item.parts if ":" in part}
    assert kernels == {*KERNELS, *OPERATORS} - {"flashinfer"}
    assert all(item.suites or item.parts == ("speed",) for item in touchpoints())
